# TransERR with a low-dimensional embedding table: 3.6M parameters, the budget in the attention encoder's paper.
# Hardware: a CPU or 1 GPU.
data: wn18rr
model: {width: 88}
sampling: {batch: 2048, group: 32, negatives: 128, sides: mixed, anchors_as_negatives: true}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: row-wise, rate: 0.005, decay_from: 0.5}
train: {steps: 6000}
