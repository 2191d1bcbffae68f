# The attention encoder on WN18RR with external text: pass embeddings of the WordNet glosses as --prepare.features.
# They distinguish the entities, so few entities are reserved and fingerprints are disabled.
# Hardware: a CPU or 1 GPU.
data: wn18rr
model: {encoder: attention, width: 128}
attention: {reserved: 0.1, similar_by: edges, neighbours: 10, hide: 0.8, gate_start: 0, feed_forward: 256, matrix_gain: 0.03}
sampling: {batch: 8192, group: 32, negatives: 128, pool: 4096, sides: mixed, anchors_as_negatives: true}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: adam, rate: 0.005, dense_gain: 4, beta2: 0.99, decay_from: 0.3}
train: {steps: 600, validations: 4}
