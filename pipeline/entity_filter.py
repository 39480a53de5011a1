"""Selects the JSON messages of one entity."""

import msgspec


class _Subject(msgspec.Struct, gc=False):
    entity: str | None = None
    scene: str | None = None


_decode_subject = msgspec.json.Decoder(_Subject).decode


def has_entity(message: bytes, entity: str | None) -> bool:
    """Return whether `entity` is None, or is the entity or the scene of `message`."""
    if entity is None:
        return True
    try:
        subject = _decode_subject(message)
    except ValueError:
        return False
    return entity in (subject.entity, subject.scene)
