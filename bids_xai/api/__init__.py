"""The functions that `bids_xai` exports."""
