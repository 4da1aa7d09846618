from asyncrl.pipelines.cli import main

main()
