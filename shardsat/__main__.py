from shardsat.cli import main

main()
