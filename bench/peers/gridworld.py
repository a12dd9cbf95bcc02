"""A whole DQN run on Gridworld, by the recipe of `bench dqn`, on any Python framework."""

import random
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from networks import q_loss, q_values
from peer import Array, Peer, Weights

BATCH, REPLAY, TARGET_MOVES, TEST_BOARDS = 200, 1000, 500, 1000


def neighbour(cell: int, action: int) -> int:
    row, column = divmod(cell, 4)
    down, right = [(-1, 0), (1, 0), (0, -1), (0, 1)][action]
    return 4 * min(max(row + down, 0), 3) + min(max(column + right, 0), 3)


class Board:
    def __init__(self) -> None:
        while True:
            self.player, self.goal, self.pit, self.wall = random.sample(range(16), 4)
            ends = (self.player, self.goal)
            if 0 not in ends or not any(map(self.is_shut_in, ends)):
                return

    def is_shut_in(self, cell: int) -> bool:
        return all(neighbour(cell, action) in (cell, self.pit, self.wall) for action in range(4))

    def observe(self) -> Array:
        state = np.random.random(64).astype(np.float32) / 100
        state[[self.player, 16 + self.goal, 32 + self.pit, 48 + self.wall]] += 1
        return state

    def move(self, action: int) -> int:
        if (cell := neighbour(self.player, action)) != self.wall:
            self.player = cell
        return {self.goal: 10, self.pit: -10}.get(self.player, -1)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def whole_run(p: Peer, weights: Weights, episodes: int) -> dict[str, Any]:
    random.seed(0)
    np.random.seed(0)
    update = p.training(partial(q_loss, p, False), weights, "adam")
    target = p.trained_weights(True)
    forward = p.compile(lambda x, *values: q_values(p, dict(zip(weights, values, strict=True)), x))

    def best_action(state: Array) -> int:
        return int(np.asarray(forward(p.array(state[None]), *p.trained_weights(False))).argmax())

    replay = [np.zeros((REPLAY, *shape), np.float32) for shape in [(64,), (), (), (64,), ()]]
    replay[1] = replay[1].astype(np.int64)
    moves, updates, resident = 0, 0, []
    start, cpu_start = time.perf_counter(), time.process_time()
    for episode in range(1, episodes + 1):
        board = Board()
        state = board.observe()
        for _ in range(51):
            action = random.randrange(4) if random.random() < 0.3 else best_action(state)
            reward = board.move(action)
            before, state = state, board.observe()
            for column, value in zip(
                replay, (before, action, reward, state, reward > 0), strict=True
            ):
                column[moves % REPLAY] = value
            moves += 1
            if moves > BATCH:
                rows = np.random.permutation(min(moves, REPLAY))[:BATCH]
                update(*(p.array(column[rows]) for column in replay), *target)
                updates += 1
            if moves % TARGET_MOVES == 0:
                target = p.trained_weights(True)
            if reward != -1:
                break
        if episode * 50 // episodes != (episode - 1) * 50 // episodes:
            resident.append(resident_bytes())
    wall_s, cpu_s = time.perf_counter() - start, time.process_time() - cpu_start

    def wins() -> bool:
        board = Board()
        rewards = (board.move(best_action(board.observe())) for _ in range(16))
        return next((reward for reward in rewards if reward != -1), -1) > 0

    return {
        "episodes": episodes,
        "updates": updates,
        "wall_s": wall_s,
        "cpu_utilization": cpu_s / wall_s,
        "win_rate": sum(wins() for _ in range(TEST_BOARDS)) / TEST_BOARDS,
        "resident_bytes": resident,
    }
