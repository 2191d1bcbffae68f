# TransERR on FB15k-237. Trains in seconds, to within a few hundredths of the paper's MRR.
# Hardware: a CPU or 1 GPU.
data: fb15k-237
model: {width: 256, identity: 1}
sampling: {batch: 4096, group: 32, negatives: 128, typed: 0.75, frequency_weights: false}
loss: {margin: 5, temperature: 1.8, penalty: 1}
optimiser: {rate: 0.003, dense_gain: 0.5}
train: {steps: 1000, validations: 1}
