"""The four original updaters as their authors published them, defects included. `docs/defects.md` explains the ids."""
