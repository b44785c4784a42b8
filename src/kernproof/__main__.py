from kernproof._cli import main

main()
