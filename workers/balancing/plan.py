"""Chooses the expert for each slot. It uses whole numbers only, so that every rank reaches the same plan."""

import heapq
from collections.abc import Iterator

import numpy as np

from moeray.workers.layers.slots import EMPTY

FINENESS = 1024  # parts of a token, for a load that copies share
EVEN_ENOUGH = 102  # percent of the mean; and a plan must better the busiest rank by as much to be worth its moves
WORTH_A_RETRY, RETRIES = 105, 2  # with few experts, equal copies may not fit the ranks: seven over four, say


def improved(table: np.ndarray, loads: np.ndarray) -> np.ndarray | None:
    """A better `table` [ranks, slots] for experts with these `loads`, or None. It keeps most experts in place."""

    def peak(plan: np.ndarray) -> int:
        return int(rank_loads(plan, loads).max())

    plan = _arrange(table, loads, _copies(loads, table.size))
    for _ in range(RETRIES):
        if 100 * len(table) * peak(plan) > WORTH_A_RETRY * FINENESS * int(loads.sum()):
            plan = min([plan, *(_arrange(table, loads, copies) for copies in _other_copies(plan, loads))], key=peak)
    return plan if EVEN_ENOUGH * peak(plan) < 100 * peak(table) else None


def rank_loads(table: np.ndarray, loads: np.ndarray) -> np.ndarray:
    return _slot_loads(table, loads).sum(1)


def _slot_loads(table: np.ndarray, loads: np.ndarray) -> np.ndarray:
    copies = np.bincount(table[table != EMPTY], minlength=len(loads))
    return np.where(table == EMPTY, 0, (FINENESS * loads // copies)[table])


def _copies(loads: np.ndarray, slots: int) -> np.ndarray:
    """Each spare slot goes to the expert whose copies are the busiest."""
    copies = np.ones_like(loads)
    busiest = sorted((-FINENESS * load, expert) for expert, load in enumerate(loads.tolist()))
    for _ in range(slots - len(loads)):
        expert = busiest[0][1]
        copies[expert] += 1
        heapq.heapreplace(busiest, (-(FINENESS * int(loads[expert]) // int(copies[expert])), expert))
    return copies


def _other_copies(table: np.ndarray, loads: np.ndarray) -> Iterator[np.ndarray]:
    """A few ways to give an expert of the busiest rank a slot that another can best do without."""
    copies, shares = np.bincount(table.ravel()), _slot_loads(table, loads)
    busiest = shares.sum(1).argmax()
    givers = sorted(np.flatnonzero(copies > 1).tolist(), key=lambda expert: loads[expert] // (copies[expert] - 1))
    for taker in table[busiest, np.argsort(-shares[busiest], kind="stable")[:2]].tolist():
        for giver in [giver for giver in givers if giver != taker][:2]:
            changed = copies.copy()
            changed[[taker, giver]] += 1, -1
            yield changed


def _arrange(table: np.ndarray, loads: np.ndarray, copies: np.ndarray) -> np.ndarray:
    return _swap(_fill(table, loads, copies), loads)


def _fill(table: np.ndarray, loads: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Drops the copies that are no longer wanted, and puts each new one on the idlest rank that has room."""
    table, missing = table.copy(), copies.copy()
    shares = FINENESS * loads // missing
    for slot, expert in enumerate(table.ravel().tolist()):
        if expert != EMPTY and missing[expert]:
            missing[expert] -= 1
        else:
            table.flat[slot] = EMPTY
    totals = np.where(table == EMPTY, 0, shares[table]).sum(1)
    for expert in sorted(np.repeat(np.arange(len(loads)), missing).tolist(), key=lambda expert: -shares[expert]):
        with_room = np.flatnonzero((table == EMPTY).any(1))
        rank = with_room[totals[with_room].argmin()]
        table[rank, (table[rank] == EMPTY).argmax()] = expert
        totals[rank] += shares[expert]
    return table


def _swap(table: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Swaps an expert of the busiest rank with another rank's, for as long as that helps."""
    shares = _slot_loads(table, loads)
    for _ in range(table.size):
        totals = shares.sum(1)
        busiest = totals.argmax()
        if 100 * len(totals) * totals[busiest] <= EVEN_ENOUGH * totals.sum():
            break
        relief = shares[busiest, :, None, None] - shares  # [its slot, another rank, that rank's slot]
        worse = np.maximum(totals[busiest] - relief, totals[:, None] + relief)
        if worse.min() >= totals[busiest]:
            break
        slot, rank, other = np.unravel_index(worse.argmin(), worse.shape)
        for array in table, shares:
            array[busiest, slot], array[rank, other] = array[rank, other], array[busiest, slot]
    return table
