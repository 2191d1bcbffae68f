# TransERR with an embedding table on wikidata-543k, evaluated with the ogbl-wikikg2 protocol.
# Pass the graph's directory as --data.
# Hardware: a CPU or 1 GPU.
model: {width: 256, identity: 0.3}
sampling: {batch: 4096, group: 32, negatives: 64, frequency_weights: false, filter_known: false}
loss: {margin: 6, temperature: 1}
optimiser: {rate: 0.003}
train: {epochs: 20, validations: 1}
evaluation: {protocol: ogb}
