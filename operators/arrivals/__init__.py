"""Expected exits per station and step: the destination model over all cards, with learned travel times."""
