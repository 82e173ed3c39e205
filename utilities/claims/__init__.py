"""The records through which the processes of one machine tell each other what they hold or wait for."""
