# The attention encoder for inductive inference on a second graph whose entities are all new. They have no reserved
# entities nearby, so the encoder relies on relation features and edges. Pass ILPC 2022's train.txt as --data.
# Hardware: a CPU or 1 GPU.
prepare: {train_on_all: true}
model: {encoder: attention, score: distmult, inverse: true, width: 192, initial: 0.1, identity: 1}
attention:
  reserved: 0.0001
  reserve_by: random
  similar_by: features
  layers: 2
  neighbours: 16
  hide: 1
  gate_start: 0.5
  log_counts: true
  fingerprint: 0.3
  fresh_fingerprints: true
  matrix_gain: 0.01
sampling: {batch: 16384, group: 64, negatives: 256, sides: mixed, anchors_as_negatives: true, frequency_weights: false}
loss: {kind: softmax, temperature: 1, penalty: 0}
optimiser: {rule: adam, rate: 0.03, beta2: 0.99, decay_from: 0.3}
train: {steps: 700}
