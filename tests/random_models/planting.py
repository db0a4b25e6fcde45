"""Plants errors, to show that a comparison can fail."""


def changing(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    if isinstance(original, property):
        monkeypatch.setattr(owner, name, property(lambda self: change(original.fget(self))))
    else:
        monkeypatch.setattr(owner, name, lambda *args: change(original(*args)))
