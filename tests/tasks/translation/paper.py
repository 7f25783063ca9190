"""Computes NST as the paper writes it, as a reference for the fast form."""

import torch


def papers_nst(student, teacher):
    """Returns section 3.3's MMD² between the neurons of two tensors of tokens × width, with k(a, b) = (a·b)²."""
    student_neurons = _unit_neurons(student)
    teacher_neurons = _unit_neurons(teacher)
    return (
        _mean_kernel(student_neurons, student_neurons)
        - 2 * _mean_kernel(student_neurons, teacher_neurons)
        + _mean_kernel(teacher_neurons, teacher_neurons)
    )


def _unit_neurons(hidden_states):
    """Returns each neuron's activations over the tokens, after scaling first tokens and then neurons to length 1."""
    tokens = [token / token.norm() for token in hidden_states.double()]
    return [neuron / neuron.norm() for neuron in torch.stack(tokens).T]


def _mean_kernel(left_neurons, right_neurons):
    total = 0
    for a in left_neurons:
        for b in right_neurons:
            total = total + (a @ b) ** 2
    return total / (len(left_neurons) * len(right_neurons))
