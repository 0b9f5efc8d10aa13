"""Write the simulated BIDS dataset that walkthrough.md analyses."""

import argparse
from pathlib import Path

from bids_xai.simulate.cohort import simulate_cohort

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_directory", type=Path)
    parser.add_argument("--participant-count", type=int, required=True)
    arguments = parser.parse_args()
    simulate_cohort(
        arguments.bids_directory,
        ["T1w"],
        participant_count=arguments.participant_count,
        seed=0,
        workers=2,
    )
