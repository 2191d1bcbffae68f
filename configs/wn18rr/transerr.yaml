# TransERR on WN18RR. Reaches the paper's accuracy.
# Hardware: a CPU or 1 GPU.
data: wn18rr
model: {width: 512}
sampling: {batch: 4096, group: 64, negatives: 256}
loss: {margin: 5, temperature: 1.5, penalty: 1.5}
optimiser: {rate: 0.004}
train: {steps: 3000, validations: 3}
