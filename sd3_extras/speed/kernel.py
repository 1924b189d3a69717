"""The sweep's arithmetic, as one compiled loop: two ReLU layers on K inputs that lie close together.

Around the mean of a state's K actions, the first layer and its ReLU are affine, but for the few units that an action
switches on or off. So the second layer needs one row for the mean and one for each dimension of the action, in place of
K rows. Each action then combines those rows, and adds a correction for each unit that it switches.
"""

import math
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite.binding import get_host_cpu_name
from torch import Tensor

from sd3_extras.speed.simd import add_multiple, dot, load, lowest_bit, positive_lanes, relu, store, zeros

WORD = 64  # the first layer's units are taken so many at a time, with a bit for each


def lanes_for(width: int) -> int:
    """The length of a vector. Four of them should fit the registers, and cover the second layer in few even turns."""
    longest = 80 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
    turns = math.ceil(width / (4 * longest))
    return 16 * math.ceil(width / (4 * 16 * turns))


def round_up(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)


@cache
def compiled(lanes: int) -> Callable:
    """The loop for vectors of this length. H1 and H2 are the layers' widths, padded with zeros."""
    wide = 4 * lanes

    def loop(
        offsets: np.ndarray,  # [B, K, A]: each action less the mean
        centres: np.ndarray,  # [B, H1]: the first layer at the mean, before its ReLU
        slopes: np.ndarray,  # [1 + A, H1], padded to fours: room for a row of `centres`, then its slope in each action
        weight: np.ndarray,  # the second layer's, unpadded
        bias: np.ndarray,  # [H2]
        head: np.ndarray,  # [H2], or empty: the weights of a last layer with one output
        table: np.ndarray,  # [H1 + len(slopes), H2]: room for `weight` transposed, and then for the affine rows
        result: np.ndarray,  # [B, K, 1] with a head, and otherwise the second layer's output [B, K, H2]
    ) -> None:
        batch_size, samples, action_size = offsets.shape
        width1 = centres.shape[1]
        width2 = len(bias)
        first_layer = np.empty(width1, np.float32)
        active = np.empty(width1, np.int64)
        rows = np.empty(action_size + width1, np.int64)  # an action's rows of the table, by their offsets in it
        amounts = np.empty(action_size + width1, np.float32)  # and how much of each it takes

        for start in range(0, len(weight), 16):  # in strips, for the cache
            for unit in range(weight.shape[1]):
                for j in range(start, min(start + 16, len(weight))):
                    table[unit, j] = weight[j, unit]

        for b in range(batch_size):
            # The affine rows, four at a time, from the units that are active at the mean.
            count = 0
            for unit in range(width1):
                slopes[0, unit] = centres[b, unit]
                active[count] = unit
                count += centres[b, unit] > 0
            for j in range(0, width2, lanes):
                for row in range(0, len(slopes), 4):
                    v0 = load(bias, j, lanes) if row == 0 else zeros(lanes)
                    v1 = v2 = v3 = zeros(lanes)
                    for i in range(count):
                        unit = np.uint64(active[i])
                        fan_out = load(table, active[i] * width2 + j, lanes)
                        v0 = add_multiple(v0, slopes[row, unit], fan_out)
                        v1 = add_multiple(v1, slopes[row + 1, unit], fan_out)
                        v2 = add_multiple(v2, slopes[row + 2, unit], fan_out)
                        v3 = add_multiple(v3, slopes[row + 3, unit], fan_out)
                    at = (width1 + row) * width2 + j
                    store(table, at, v0)
                    store(table, at + width2, v1)
                    store(table, at + 2 * width2, v2)
                    store(table, at + 3 * width2, v3)

            for k in range(samples):
                # The action takes each affine row by its offset.
                for a in range(action_size):
                    rows[a] = (width1 + 1 + a) * width2
                    amounts[a] = offsets[b, k, a]
                count = action_size

                # A unit that it switches, either way, adds the size of its input times its row of weights.
                for start in range(0, width1, WORD):
                    at_mean = load(slopes, start, WORD)
                    inputs = at_mean
                    for a in range(action_size):
                        inputs = add_multiple(inputs, amounts[a], load(slopes, (1 + a) * width1 + start, WORD))
                    store(first_layer, start, inputs)
                    switched = positive_lanes(inputs) ^ positive_lanes(at_mean)
                    while switched:
                        unit = start + lowest_bit(switched)
                        rows[np.uint64(count)] = unit * width2
                        amounts[np.uint64(count)] = abs(first_layer[np.uint64(unit)])
                        count += 1
                        switched &= switched - 1

                # The second layer is the sum of all those rows.
                output = np.float32(0)
                for j in range(0, width2, wide):
                    total = load(table, width1 * width2 + j, wide)
                    for i in range(count):
                        total = add_multiple(total, amounts[i], load(table, rows[i] + j, wide))
                    if len(head):
                        output += dot(relu(total), load(head, j, wide))
                    else:
                        store(result, (b * samples + k) * width2 + j, relu(total))
                if len(head):
                    result[b, k, 0] = output

    # A cache file of its own, so that jobs that start together on different sizes or CPUs never write the same one.
    loop.__qualname__ = f"loop_{lanes}_{get_host_cpu_name()}"
    try:
        return numba.njit(cache=True)(loop)
    except RuntimeError:  # neither the installation nor the user's cache folder can be written
        return numba.njit(loop)


def padded(tensor: Tensor, width: int) -> Tensor:
    return F.pad(tensor, (0, width - tensor.shape[-1])).contiguous()


def two_layers(states: Tensor, actions: Tensor, parameters: list[Tensor]) -> Tensor:
    """From states [B, S] and actions [B, K, A], through two ReLU layers, and a last one with one output, if given."""
    weight1, bias1, weight2, bias2, *last = parameters
    batch_size, samples, action_size = actions.shape
    lanes = lanes_for(len(weight2))
    width1 = round_up(len(weight1), WORD)
    width2 = round_up(len(weight2), 4 * lanes)

    mean = actions.mean(dim=1)
    offsets = (actions - mean[:, None]).contiguous()
    centres = padded(F.linear(torch.cat([states, mean], dim=1), weight1, bias1), width1)
    slopes = torch.zeros(round_up(1 + action_size, 4), width1)
    slopes[1 : 1 + action_size, : len(weight1)] = weight1[:, -action_size:].T
    head = padded(last[0][0], width2) if last else torch.empty(0)
    table = torch.zeros(width1 + len(slopes), width2)
    result = torch.empty(batch_size, samples, 1 if last else width2)

    tensors = [offsets, centres, slopes, weight2.contiguous(), padded(bias2, width2), head, table, result]
    compiled(lanes)(*(tensor.detach().numpy() for tensor in tensors))
    return result + last[1] if last else result[..., : len(weight2)]
