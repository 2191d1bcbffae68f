# The attention encoder on WD50K, with 1.6M parameters, evaluated with the ogbl-wikikg2 protocol.
# Hardware: a CPU or 1 GPU.
data: wd50k
model: {encoder: attention, width: 112, identity: 0.3}
attention: {reserved: 0.22, layers: 1, neighbours: 16, hide: 0.6, gate_start: 1, matrix_gain: 0.05}
sampling: {batch: 16384, group: 64, negatives: 512, sides: both, frequency_weights: false}
loss: {margin: 3, temperature: 3, penalty: 0}
optimiser: {rule: adam, rate: 0.015, beta2: 0.99, decay_from: 0.2}
train: {steps: 450, validations: 3}
evaluation: {protocol: ogb}
