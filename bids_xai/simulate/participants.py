"""The demographics, disease severity and random seed of simulated participants."""

from dataclasses import dataclass

import numpy as np

RANDOM_STREAMS = ("anatomy", "T1w", "dwi")


@dataclass(frozen=True)
class SimulatedParticipant:
    participant_id: str
    age: int
    sex: str
    diagnosis: str
    severity: float
    """0 in controls; from 0.5 to 1 in AD."""
    seed: int

    def create_rng(self, stream: str) -> np.random.Generator:
        """Return the generator for `stream`, one of `RANDOM_STREAMS`.

        With separate streams, a scan does not depend on which other modalities are simulated.
        """
        return np.random.default_rng([self.seed, RANDOM_STREAMS.index(stream)])


def sample_participants(count: int, *, seed: int) -> list[SimulatedParticipant]:
    """Return `count` participants in age- and sex-matched case-control pairs, drawn by `seed`."""
    rng = np.random.default_rng(seed)
    ages = rng.integers(60, 88, size=count)
    digit_count = max(2, len(str(count)))
    participants = []
    for number, index in enumerate(rng.permutation(count), start=1):
        pair_index, is_patient = divmod(int(index), 2)
        participants.append(
            SimulatedParticipant(
                participant_id=f"sub-{number:0{digit_count}d}",
                age=int(ages[pair_index]),
                sex="FM"[pair_index % 2],
                diagnosis="AD" if is_patient else "CN",
                severity=is_patient * rng.uniform(0.5, 1),
                seed=int(rng.integers(2**63)),
            )
        )
    return participants
