"""The routes of the head's service, by subject. `tvmci.cluster.client` has the other end of each."""
