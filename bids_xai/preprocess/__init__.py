"""Preprocessing of raw images into network inputs. Independent of diagnostic labels."""
