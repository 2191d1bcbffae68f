# TransERR with the attention encoder and all its attention modules on ogbl-wikikg2, with under 10M parameters.
# The embedding dimension, depth and neighbour count are the WD50K recipe's. Accuracy on ogbl-wikikg2 has not been
# measured; best.yaml is the leaderboard recipe.
# Hardware: 1 to 8 GPUs.
data: ogbl-wikikg2
model: {encoder: attention, width: 112, identity: 0.3}
attention:
  reserved: 0.033
  similar_by: graph
  layers: 1
  neighbours: 16
  hide: 0.6
  gate_start: 1
  feed_forward: 0
  matrix_gain: 0.05
  self_attention: true
  attention_pooling: true
  fusion_attention: true
  edge_attention: true
sampling: {batch: 16384, group: 64, negatives: 128, pool: 0, sides: both, frequency_weights: false, filter_known: false}
loss: {margin: 3, temperature: 3, penalty: 0}
optimiser: {rule: adam, rate: 0.005, beta2: 0.99, decay_from: 0.2}
train: {steps: 25000, validations: 4}
evidence: {hold_back: 10000}  # OGB forbids fitting on validation labels
