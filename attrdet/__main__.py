from attrdet.cli import main

main()
