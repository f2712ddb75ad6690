TOP_RATE: object
AVERAGE: object
SMOOTH: object
STORE: object
