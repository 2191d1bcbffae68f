# TransERR with an embedding table on WD50K, evaluated with the ogbl-wikikg2 protocol.
# Hardware: a CPU or 1 GPU.
data: wd50k
model: {width: 128, identity: 1}
sampling: {batch: 4096, group: 64, negatives: 128, sides: mixed}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: row-wise, rate: 0.003, decay_from: 0.5}
train: {steps: 2000, validations: 4}
evaluation: {protocol: ogb}
