from lowtide._cli import main

raise SystemExit(main())
