"""The peers' programs from Kafka into Redis. All write at least once, to one hash."""
