# The most accurate recipe for FB15k-237: TransERR with a larger reranker (the `evidence` settings).
# Hardware: a CPU or 1 GPU.
data: fb15k-237
model: {width: 512, identity: 1}
sampling: {batch: 4096, group: 32, negatives: 128, typed: 0.75, frequency_weights: false}
loss: {margin: 5.5, temperature: 1.7, penalty: 2}
optimiser: {rate: 0.002, dense_gain: 0.6}
train: {steps: 3200, validations: 1}
evidence: {candidates: 40, paths: 16384, triples: 20000, networks: 4, epochs: 10}
