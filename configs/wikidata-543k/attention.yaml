# The attention encoder on wikidata-543k, with under 5M parameters, evaluated with the ogbl-wikikg2 protocol.
# Pass the graph's directory as --data.
# Hardware: a CPU or 1 GPU.
model: {encoder: attention, score: distmult, inverse: true, width: 128, identity: 1}
attention:
  reserved: 0.054
  similar_by: edges
  neighbours: 10
  hide: 1
  feed_forward: 256
  matrix_gain: 0.05
  self_attention: true
  attention_pooling: true
  fusion_attention: true
  edge_attention: true
sampling: {batch: 8192, group: 32, negatives: 256, pool: 4096, frequency_weights: false, filter_known: false}
loss: {kind: softmax, temperature: 1, penalty: 0, n3: 0.01}
optimiser: {rule: adam, rate: 0.025, beta2: 0.99, decay_from: 0.2}
train: {steps: 2000, validations: 1}
evaluation: {protocol: ogb}
evidence: {candidates: 48, paths: 8192, triples: 20000, networks: 4}
