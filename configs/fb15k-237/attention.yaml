# The attention encoder on FB15k-237, with 1.8M parameters. The graph is small enough to reserve most entities.
# Hardware: a CPU or 1 GPU.
data: fb15k-237
model: {encoder: attention, width: 128, identity: 0.3}
attention: {reserved: 0.75, layers: 1, neighbours: 32, hide: 0.75, gate_start: 1, matrix_gain: 0.05}
sampling: {batch: 8192, group: 64, negatives: 512, sides: both, frequency_weights: false}
loss: {margin: 5, temperature: 1.5, penalty: 0.15}
optimiser: {rule: adam, rate: 0.012, beta2: 0.99, decay_from: 0.1}
train: {steps: 1300, validations: 4}
