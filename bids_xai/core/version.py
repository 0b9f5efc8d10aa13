"""The installed package version, which is defined in the file `version`."""

from importlib.metadata import version

VERSION = version("bids_xai")
