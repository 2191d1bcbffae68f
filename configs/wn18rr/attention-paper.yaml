# The attention encoder on WN18RR with its paper's settings (Table 1); unspecified settings follow EARL.
# Hardware: 1 GPU, as each step encodes nearly the whole graph.
data: wn18rr
model: {encoder: attention, score: rotate, width: 300, initial: 0.08}  # 150 complex numbers
attention:
  reserved: 0.1
  reserve_by: random
  k: 10
  similar_by: features
  layers: 2
  neighbours: null
  hide: 0
  gate_start: null
  fingerprint: 0
  relu: true
  dropout: 0.1
  matrix_gain: 1
sampling: {batch: 1024, group: 1, negatives: 256, sides: both, frequency_weights: false}
loss: {margin: 10, temperature: 0, penalty: 0}  # Equation 9 weights the negatives uniformly
optimiser: {rule: adam, rate: 0.001, schedule: constant}
train: {steps: 50000, validations: 50, patience: 20}
evidence: {enabled: false}
