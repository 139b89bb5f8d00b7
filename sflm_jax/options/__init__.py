"""How settings are declared, checked and chosen."""
