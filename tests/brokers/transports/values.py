"""Named values as plain dicts, since a plain queue keeps only their data."""

from duto.model.records import Write


def read_values(broker):
    return {name: value.data for name, value in broker.values([""]).items()}


def write_values(broker, values):
    """`None` deletes one."""
    broker.write([Write(name, data, delete=data is None) for name, data in values.items()])
