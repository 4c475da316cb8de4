"""How bytes are framed into records and decoded. Users import `summingbird.formats`."""
