own: 7
