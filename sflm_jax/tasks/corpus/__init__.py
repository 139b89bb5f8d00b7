"""What the tasks that tokenise files share."""
