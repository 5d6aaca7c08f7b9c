"""Plans the steps of other libraries' trainers. None of those libraries is imported here."""
