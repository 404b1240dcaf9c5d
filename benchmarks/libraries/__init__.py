"""One module for each library, with the same few functions.

`write(job, samples)` stores samples, and `batches(job)` opens a dataset and returns one shuffled epoch of
collated batches. Where writing is compared, `count(job)` says how many samples are stored, and
`optimize(job, fn, inputs)` converts files in parallel.
"""
