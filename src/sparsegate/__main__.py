from sparsegate.cli import main

main()
