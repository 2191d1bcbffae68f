# TransERR on FB15k-237 with typed negatives. Reaches the paper's accuracy.
# Hardware: a CPU or 1 GPU.
data: fb15k-237
model: {width: 1000, identity: 1}
sampling: {batch: 4096, group: 32, negatives: 128, typed: 0.75, frequency_weights: false}
loss: {margin: 6, temperature: 1.6, penalty: 3}
optimiser: {rate: 0.0015, dense_gain: 0.7}
train: {steps: 5000, validations: 1}
