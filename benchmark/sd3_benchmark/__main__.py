from sd3_benchmark.cli import main

main()
