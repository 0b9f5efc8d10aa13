"""The derivatives: file names, JSON records and cache invalidation."""
