# The best of 2 trials had validation MRR 0.0255 after 12 steps. With no tuning it was 0.0235 after 12 steps.
model:
  width: 8
  identity: 0.0
  inverse: false
data: graph
sampling:
  negatives: 64
  filter_known: true
  frequency_weights: true
  typed: 0.0
train:
  steps: 12
loss:
  margin: 6.0
  temperature: 1.0
  penalty: 0.4
optimiser:
  rate: 0.03
  dense_gain: 1.0
