# The attention encoder on WN18RR, with 2M parameters. Entity fingerprints, zero-initialised gates and query entities
# as negatives let it learn the symmetric relations.
# Hardware: a CPU or 1 GPU.
data: wn18rr
model: {encoder: attention, width: 128}
attention: {reserved: 0.34, layers: 1, neighbours: null, hide: 0.7, gate_start: 0, fingerprint: 0.025, matrix_gain: 0.03}
sampling: {batch: 8192, group: 32, negatives: 128, sides: mixed, anchors_as_negatives: true}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: adam, rate: 0.005, dense_gain: 4, beta2: 0.99, decay_from: 0.3}
train: {steps: 600, validations: 4}
