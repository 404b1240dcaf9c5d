"""Section 8 of spec/order.md in plain Python, one sample at a time."""

from fractions import Fraction


def length_class(length):
    """Return a number that is equal for the lengths of one group, and rises with them."""
    if not length:
        return -10_000
    fraction, exponent = Fraction(length), 0
    while fraction >= 1:
        fraction, exponent = fraction / 2, exponent + 1
    while fraction < Fraction(1, 2):
        fraction, exponent = fraction * 2, exponent - 1
    return 5 * exponent + sum(64 * fraction >= edge for edge in (37, 42, 48, 56))


def by_length(values, lengths, budget):
    """Return each sample's group, and each group's batch size."""
    pairs = [(value, length_class(length)) for value, length in zip(values, lengths)]
    numbers = {pair: number for number, pair in enumerate(sorted(set(pairs)))}
    longest = [max(length for own, length in zip(pairs, lengths) if own == pair) for pair in numbers]
    shortest = min((own for own in longest if own), default=1)
    sizes = [max(1, Fraction(budget) // Fraction(own or shortest)) for own in longest]
    return [numbers[pair] for pair in pairs], sizes


def steps(groups, batch_sizes, ranks, drop_last, nexts=None):
    """Return the group and the positions of each step, given the group at each position of an epoch."""
    found = []
    for group, size in enumerate(batch_sizes):
        queue = [at for at, own in enumerate(groups) if own == group and at >= (nexts[group] if nexts else 0)]
        for first in range(0, len(queue), size * ranks):
            step = queue[first : first + size * ranks]
            if len(step) == size * ranks or not drop_last:
                found.append((group, step))
    return sorted(found, key=lambda step: step[1][-1])
