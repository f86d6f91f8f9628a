"""Chooses the expert for each slot. It uses whole numbers only, so that every rank reaches the same plan."""

import heapq

import numpy as np

from moeray.workers.layers.slots import EMPTY

FINENESS = 1024  # parts of a token, for a load that copies share
EVEN_ENOUGH = 102  # percent of the mean; and a plan must better the busiest rank by as much to be worth its moves


def improved(table: np.ndarray, loads: np.ndarray) -> np.ndarray | None:
    """A better `table` [ranks, slots] for experts with these `loads`, or None. It keeps most experts in place."""
    plan = _swap(_fill(table, loads), loads)
    return plan if EVEN_ENOUGH * rank_loads(plan, loads).max() < 100 * rank_loads(table, loads).max() else None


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


def _fill(table: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Drops the copies that are no longer wanted, and puts each new one on the idlest rank that has room."""
    table, missing = table.copy(), _copies(loads, table.size)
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
