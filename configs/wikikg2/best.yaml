# The ogbl-wikikg2 leaderboard recipe: under 10M parameters, no external data, and no fitting on validation labels.
# It differs from wikidata-543k/attention.yaml in twice the batch size and negative pool, 20 epochs, a lower learning
# rate for the longer schedule, and the default reranker. The reserved fraction leaves 1.7M parameters for the reranker.
# Accuracy on ogbl-wikikg2 has not been measured.
# Hardware: 1 GPU.
data: ogbl-wikikg2
model: {encoder: attention, score: distmult, inverse: true, width: 128, identity: 1}
attention:
  reserved: 0.023
  similar_by: edges
  neighbours: 10
  hide: 1
  feed_forward: 256
  matrix_gain: 0.05
  self_attention: true
  attention_pooling: true
  fusion_attention: true
  edge_attention: true
sampling: {batch: 16384, group: 32, negatives: 256, pool: 8192, frequency_weights: false, filter_known: false}
loss: {kind: softmax, temperature: 1, penalty: 0, n3: 0.01}
optimiser: {rule: adam, rate: 0.01, beta2: 0.99, decay_from: 0.2}
train: {steps: 20000, validations: 4}
evidence: {hold_back: 10000}
