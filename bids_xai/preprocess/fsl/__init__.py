"""FSL's BET and FLIRT, through nipype."""
