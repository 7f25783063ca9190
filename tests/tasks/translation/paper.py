import torch


def papers_nst(student, teacher):
    """Section 3.3, for one sentence (tokens × width): MMD² between neurons, with k(a, b) = (a·b)²."""

    def neurons(states):
        tokens = [token / token.norm() for token in states.double()]
        return [neuron / neuron.norm() for neuron in torch.stack(tokens).T]

    def k(a, b):
        return (a @ b) ** 2

    s, t = neurons(student), neurons(teacher)
    return (
        sum(k(a, b) for a in s for b in s) / len(s) ** 2
        - 2 * sum(k(a, b) for a in s for b in t) / (len(s) * len(t))
        + sum(k(a, b) for a in t for b in t) / len(t) ** 2
    )
