from trt_bisect.cli import main

raise SystemExit(main())
