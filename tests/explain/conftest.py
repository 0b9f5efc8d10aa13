from network_fixtures import build_random_network  # noqa: F401
