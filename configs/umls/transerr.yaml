# TransERR on UMLS, which has 135 entities.
# Hardware: a CPU; the graph is too small to benefit from a GPU.
data: umls
model: {width: 256}
sampling: {batch: 160, group: 8, negatives: 64}
loss: {margin: 9, temperature: 1, penalty: 0.02}
optimiser: {rate: 0.01}
train: {steps: 1000}
