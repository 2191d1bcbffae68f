# TransERR on WN18. Reaches the paper's accuracy.
# Hardware: a CPU or 1 GPU.
data: wn18
model: {width: 512}
sampling: {batch: 4096, group: 64, negatives: 256}
loss: {margin: 8, temperature: 1, penalty: 0.15}
optimiser: {rate: 0.002}
train: {steps: 2500, validations: 3}
