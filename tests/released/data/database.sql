BEGIN TRANSACTION;
CREATE TABLE cache (
	project_id INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	content TEXT NOT NULL,
	CONSTRAINT pk_cache PRIMARY KEY (project_id, "key"),
	CONSTRAINT fk_cache_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
CREATE TABLE commits (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	hash TEXT NOT NULL,
	subject TEXT NOT NULL,
	parents TEXT NOT NULL,
	url TEXT NOT NULL,
	date DOUBLE,
	recorded_at DOUBLE NOT NULL,
	CONSTRAINT pk_commits PRIMARY KEY (id),
	CONSTRAINT uq_commits UNIQUE (project_id, hash),
	CONSTRAINT fk_commits_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "commits" VALUES(1,1,'v1','','','',1.79827806240769910812e+09,1.79827806249639248845e+09);
INSERT INTO "commits" VALUES(2,1,'0.1.0+fd1bb7f8a6','Longwatch 0.1.0, installed','','',NULL,1.79827806367930340767e+09);
INSERT INTO "commits" VALUES(3,2,'v1','','','',1.79827808061112594606e+09,1.79827808067478728294e+09);
INSERT INTO "commits" VALUES(4,3,'v1','','','',1.79827808078936100008e+09,1.79827808107657861709e+09);
INSERT INTO "commits" VALUES(5,4,'cc17f912b9194590852a5b99fb6bbb11786b1755','Update the e4m3 cache''s quality figure','bf098733f6ab6166140eec2dd6632afa38272946','',1798232656.0,1.79827809463437294961e+09);
CREATE TABLE longwatch_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT longwatch_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "longwatch_version" VALUES('0001');
CREATE TABLE machines (
	id INTEGER NOT NULL,
	fingerprint TEXT NOT NULL,
	name TEXT NOT NULL,
	hardware TEXT NOT NULL,
	CONSTRAINT pk_machines PRIMARY KEY (id),
	CONSTRAINT uq_machines UNIQUE (fingerprint)
);
INSERT INTO "machines" VALUES(1,'43b7c742cf484ed0','runner','{"arch":"x86_64","cpu":"AMD EPYC","cpu_model":"26/2","cores":2,"gpus":[]}');
INSERT INTO "machines" VALUES(2,'2f6d970802c17deb','far','{}');
CREATE TABLE measurements (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	series_id INTEGER NOT NULL,
	status TEXT NOT NULL,
	value DOUBLE,
	samples BLOB NOT NULL,
	reason TEXT NOT NULL,
	details TEXT NOT NULL,
	CONSTRAINT pk_measurements PRIMARY KEY (id),
	CONSTRAINT ck_measurements_value CHECK ((status = 'ok') = (value IS NOT NULL)),
	CONSTRAINT fk_measurements_run_id FOREIGN KEY(run_id) REFERENCES runs (id),
	CONSTRAINT fk_measurements_series_id FOREIGN KEY(series_id) REFERENCES series (id)
);
INSERT INTO "measurements" VALUES(1,1,1,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(2,1,2,'ok',0.003791,X'1AC39CA04D0E6F3F','','');
INSERT INTO "measurements" VALUES(3,1,3,'ok',363544576.0,X'','','');
INSERT INTO "measurements" VALUES(4,1,4,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(5,1,5,'ok',0.00351,X'E2CCAFE600C16C3F','','');
INSERT INTO "measurements" VALUES(6,1,6,'ok',363544576.0,X'','','');
INSERT INTO "measurements" VALUES(7,1,7,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(8,2,8,'ok',0.00872762399990279,X'0000D8001EB1833F00004E861DA5823F000072EB1F58823F00007E708A03823F000036DDC9DF813F','','');
INSERT INTO "measurements" VALUES(9,2,9,'ok',1.37153169998782686889e-02,X'00001CBA25AE8D3F008094377186A13F00008A26181A8C3F0000C0AFC6168C3F0000F65465178C3F','','');
INSERT INTO "measurements" VALUES(10,2,10,'ok',3.57380300010845530778e-03,X'0000040D85BB723F000098CC31866D3F00007855D7096E3F000040E0CE466D3F00004C975828703F','','');
INSERT INTO "measurements" VALUES(11,2,11,'ok',2.35233000012158299796e-03,X'0000708D3145633F000060B23BEE653F0000807FA095613F','','');
INSERT INTO "measurements" VALUES(12,2,12,'ok',2.35233000012158299796e-03,X'0000708D3145633F000060B23BEE653F0000807FA095613F','','');
INSERT INTO "measurements" VALUES(13,2,13,'ok',2.35233000012158299796e-03,X'0000708D3145633F000060B23BEE653F0000807FA095613F','','');
INSERT INTO "measurements" VALUES(14,2,14,'ok',1.0,X'000000000000F03F000000000000F03F000000000000F03F','','');
INSERT INTO "measurements" VALUES(15,2,15,'ok',245645312.0,X'000000008048AD41','','');
INSERT INTO "measurements" VALUES(16,2,16,'ok',3.1784122711542295292e-07,X'000000807854953E','','');
INSERT INTO "measurements" VALUES(17,2,17,'ok',2.74157200010449741967e-03,X'0000A093FFD86A3F0000A8659144643F000090427E75663F','','');
INSERT INTO "measurements" VALUES(18,2,18,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(19,2,19,'ok',3.64574000059292302466e-04,X'0000C016AC063B3F0000404B7B97333F0000406889E4373F','','');
INSERT INTO "measurements" VALUES(20,2,20,'ok',7.52019998344621853902e-05,X'000000E926A8163F00000085B8B6133F000000DEE730133F','','');
INSERT INTO "measurements" VALUES(21,2,21,'ok',6.94586999998136889189e-04,X'000000055400483F000000D9F070423F000080399EC2463F','','');
INSERT INTO "measurements" VALUES(22,2,22,'ok',0.000164635000146518,X'0000009B627D2F3F000080FD8394243F000000E23B94253F','','');
INSERT INTO "measurements" VALUES(23,2,23,'ok',0.00010937299998659,X'0000001E5A781F3F000000D5E5AB1C3F0000002594BE103F','','');
INSERT INTO "measurements" VALUES(24,2,24,'ok',1.38069299964627134613e-03,X'000040BB759E5B3F0000B02611D2543F0000E0D10B9F563F','','');
INSERT INTO "measurements" VALUES(25,2,25,'ok',4.92688937498542145476e-04,X'0000D46FF924403F0000D0C73FDD3F3F0000FEFCB20C413F','','');
INSERT INTO "measurements" VALUES(26,2,26,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(27,2,27,'ok',7.03037500000055354254e-06,X'004ED9DB260FDD3E001CD9C3CE7CDD3E002D2B49DB4EE43E','','');
INSERT INTO "measurements" VALUES(28,2,28,'ok',6.82374999999969897995e-07,X'0042777E8EE5A63E0090ADA3B47BA53E00A6345FAE10A93E','','');
INSERT INTO "measurements" VALUES(29,2,29,'ok',6.17510000208732487761e-05,X'50BBEB0F2B20103FA8F0321A0A30103FB0320C3F063F123F','','');
INSERT INTO "measurements" VALUES(30,2,30,'ok',8.81573124758006088086e-05,X'0000006C483C163F00009018231C173F000050F2C1C3183F','','');
INSERT INTO "measurements" VALUES(31,2,31,'ok',8.08150002740149e-06,X'00008037566EE13E0000004D1176E03E000000E8B8F2E03E','','');
INSERT INTO "measurements" VALUES(32,2,32,'ok',3.30430437551991809923e-04,X'537042ECB3A7353F9E0856DBD205353F99FFEBF41E22363F','','');
INSERT INTO "measurements" VALUES(33,2,33,'ok',242597888.0,X'0000000080EBAC41','','');
INSERT INTO "measurements" VALUES(34,2,34,'ok',163840.0,X'0000000000000441','','');
INSERT INTO "measurements" VALUES(35,2,35,'ok',17.0,X'000000000000314000000000000031400000000000003140','','');
INSERT INTO "measurements" VALUES(36,2,36,'ok',80.0,X'000000000000544000000000000054400000000000005440','','');
INSERT INTO "measurements" VALUES(37,2,37,'ok',17856.0,X'000000000070D140000000000070D140000000000070D140','','');
INSERT INTO "measurements" VALUES(38,2,38,'ok',3.1784122711542295292e-07,X'000000807854953E','','');
INSERT INTO "measurements" VALUES(39,2,39,'ok',2.19342300010794133413e-03,X'0000F0C1C908683F0000A801F1F7613F0000107CCB83613F','','');
INSERT INTO "measurements" VALUES(40,2,40,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(41,2,41,'ok',0.000290623999944728,X'0000803FD4E83B3F000080A6EFAC323F00004093DC0B333F','','');
INSERT INTO "measurements" VALUES(42,2,42,'ok',5.82659999963652808219e-05,X'000000AF1980103F00000084548C0E3F000000AC04A9093F','','');
INSERT INTO "measurements" VALUES(43,2,43,'ok',0.000577740999915477,X'0000606358444B3F0000C0BC222D423F0000A05971EE423F','','');
INSERT INTO "measurements" VALUES(44,2,44,'ok',1.1940899980800168123e-04,X'00000041BC09293F000000FF664D1F3F000000CB56BF1B3F','','');
INSERT INTO "measurements" VALUES(45,2,45,'ok',5.70050001442723441869e-05,X'000000425FBC173F000000E414E30D3F0000004416990B3F','','');
INSERT INTO "measurements" VALUES(46,2,46,'ok',1.11908000008043018169e-03,X'0000202B33D0553F00002000C355523F000050E26067513F','','');
INSERT INTO "measurements" VALUES(47,2,47,'ok',3.93729437504930501745e-04,X'00001AD5ECF8403F0000BC0EAFCD393F000004480AB8393F','','');
INSERT INTO "measurements" VALUES(48,2,48,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(49,2,49,'ok',6.95462500000009267719e-06,X'00A3B6EDDEFEDA3E00027AC3782BDD3E00483E195D8ADD3E','','');
INSERT INTO "measurements" VALUES(50,2,50,'ok',6.09687499999902841885e-07,X'006C5AAD3C16A53E00FCB9FD2C75A43E006E6847CDFEA03E','','');
INSERT INTO "measurements" VALUES(51,2,51,'ok',6.08105000175038646476e-05,X'20361D7EBFF60E3F400C97B003FB103FA085E1DED8E10F3F','','');
INSERT INTO "measurements" VALUES(52,2,52,'ok',7.10560625094558417913e-05,X'00008090100B133F0000D0DB7DA0123F0000600FA2D8113F','','');
INSERT INTO "measurements" VALUES(53,2,53,'ok',6.13418754369377e-06,X'000000D255F9DF3E000000537DE9D83E000000A288BAD93E','','');
INSERT INTO "measurements" VALUES(54,2,54,'ok',2.49867249973805786045e-04,X'7AD1FAA4D159383FEA77C93C4004303FF521BFAA1360303F','','');
INSERT INTO "measurements" VALUES(55,2,55,'ok',242589696.0,X'0000000040EBAC41','','');
INSERT INTO "measurements" VALUES(56,2,56,'ok',163840.0,X'0000000000000441','','');
INSERT INTO "measurements" VALUES(57,2,57,'ok',17.0,X'000000000000314000000000000031400000000000003140','','');
INSERT INTO "measurements" VALUES(58,2,58,'ok',80.0,X'000000000000544000000000000054400000000000005440','','');
INSERT INTO "measurements" VALUES(59,2,59,'ok',17856.0,X'000000000070D140000000000070D140000000000070D140','','');
INSERT INTO "measurements" VALUES(60,2,60,'ok',3.1784122711542295292e-07,X'000000807854953E','','');
INSERT INTO "measurements" VALUES(61,2,61,'ok',1.26976092741965500146e-04,X'ADB5D6549CA4203F7CEF0D79561F223F9D738EA7F6B1193F','','');
INSERT INTO "measurements" VALUES(62,2,62,'ok',1.5208163265423518904e-04,X'6EDBB629E741283F54F0F24603EF233F44637D762DDC1D3F','','');
INSERT INTO "measurements" VALUES(63,2,63,'ok',1.06451535152118504051e+09,X'31B6C28B9BB9CF410F96D7FB9B22CD410E820DA4718CD441','','');
INSERT INTO "measurements" VALUES(64,2,64,'ok',4.12300664720532950013e-07,X'0000008045AB9B3E','','');
INSERT INTO "measurements" VALUES(65,2,65,'ok',3.21507373332678963312e-03,X'898810C5516D6E3FCDCCBCDC613B6A3F66663E917F566A3F','','');
INSERT INTO "measurements" VALUES(66,2,66,'ok',3.44631100000469814403e-03,X'000097C6E8E66A3F00002E21703B6C3F00005B734AB76C3F','','');
INSERT INTO "measurements" VALUES(67,2,67,'ok',9.39343916665317558989e-03,X'55552410DE3C833F0000486D1306823FABAA4DF4A158843F','','');
INSERT INTO "measurements" VALUES(68,2,68,'ok',1.67637854899926086425e+11,X'35277F7693E44042659EE7B42B9843428AF65955FF834342','','');
INSERT INTO "measurements" VALUES(69,2,69,'ok',1.56389851060819885255e+11,X'FB53E19D3C1B4342F268DADFC7344242688F41CC41E64142','','');
INSERT INTO "measurements" VALUES(70,2,70,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(71,2,71,'ok',2.12245686270762234926e-06,X'00000000F1CDC13E','','');
INSERT INTO "measurements" VALUES(72,2,72,'ok',3.48341799985973921138e-03,X'00005459B403753F0000B8E612376C3F000068CC41896C3F','','');
INSERT INTO "measurements" VALUES(73,2,73,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(74,2,74,'ok',3.27428999604178344595e-04,X'6024A12F1F71413F803FE4F0F92E333FC0FA55D85875353F','','');
INSERT INTO "measurements" VALUES(75,2,75,'ok',5.92970002977104629349e-05,X'003E4147EC5C163F800741E555420C3F807A8E6AB5160F3F','','');
INSERT INTO "measurements" VALUES(76,2,76,'ok',0.000687003999865942,X'28647EDDF8AD523F9069CDC1CE29453F603217DB0183463F','','');
INSERT INTO "measurements" VALUES(77,2,77,'ok',5.43260999847916536964e-04,X'0000E0DEB3B0423F0000201D34CD413F0000204E0BCB403F','','');
INSERT INTO "measurements" VALUES(78,2,78,'ok',1.13689000045269494876e-04,X'000080C63A1D243F000000268ACD1D3F0000003BE44F1C3F','','');
INSERT INTO "measurements" VALUES(79,2,79,'ok',1.7948100001802863232e-03,X'E47AA6713CB3653F1C333690FA675D3F4C741ADF72505D3F','','');
INSERT INTO "measurements" VALUES(80,2,80,'ok',2.54786200002854457125e-03,X'0000C00BB1B36E3F0000F08F5465633F0000E0FE40DF643F','','');
INSERT INTO "measurements" VALUES(81,2,81,'ok',242585600.0,X'0000000020EBAC41','','');
INSERT INTO "measurements" VALUES(82,2,82,'ok',2.0,X'000000000000004000000000000000400000000000000040','','');
INSERT INTO "measurements" VALUES(83,2,83,'ok',66.0,X'000000000080504000000000008050400000000000805040','','');
INSERT INTO "measurements" VALUES(84,2,84,'ok',0.0,X'000000000000000000000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(85,2,85,'ok',5.46191188277589390054e-07,X'00000020BF53A23E','','');
INSERT INTO "measurements" VALUES(86,2,86,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(87,2,87,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(88,2,88,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(89,2,89,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(90,2,90,'ok',3.37885199996890150941e-03,X'00004010BA606D3F0000D05AF7AD6B3F000090FD17FB673F','','');
INSERT INTO "measurements" VALUES(91,2,91,'ok',256462848.0,X'00000000A092AE41','','');
INSERT INTO "measurements" VALUES(92,2,92,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(93,2,93,'ok',0.0,X'0000000000000000','','');
INSERT INTO "measurements" VALUES(94,2,94,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(95,2,95,'ok',1.0,X'000000000000F03F','','');
INSERT INTO "measurements" VALUES(96,2,96,'ok',1.61616675006825971649e-03,X'0000C2009197603F0000C09554BC553F000088D5B17A5A3F','','');
INSERT INTO "measurements" VALUES(97,2,97,'ok',2.44879499996386584825e-03,X'00007863CD0A6D3F000010CE7E0F643F0000B0CFD20B5A3F','','');
INSERT INTO "measurements" VALUES(98,2,98,'ok',5.33333333333333325931e-01,X'111111111111E13F111111111111E13F111111111111E13F','','');
INSERT INTO "measurements" VALUES(99,2,99,'ok',187.0,X'000000000060674000000000006067400000000000606740','','');
INSERT INTO "measurements" VALUES(100,2,100,'ok',242622464.0,X'0000000040ECAC41','','');
INSERT INTO "measurements" VALUES(101,2,101,'ok',1.23791210171475540846e-06,X'000000C0CAC4B43E','','');
INSERT INTO "measurements" VALUES(102,2,102,'ok',0.0,X'0000000000000000','','');
INSERT INTO "measurements" VALUES(103,2,103,'ok',8.36082890625533536876e-04,X'0040F20502244B3F0080A1D3A2274C3F0080035692654B3F','','');
INSERT INTO "measurements" VALUES(104,2,104,'ok',262082560.0,X'00000000203EAF41','','');
INSERT INTO "measurements" VALUES(105,2,105,'ok',4.85118050619348650798e-07,X'000000E02147A03E','','');
INSERT INTO "measurements" VALUES(106,3,106,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(107,3,107,'ok',0.005723,X'59315C1D0071773F','','');
INSERT INTO "measurements" VALUES(108,3,108,'ok',370274304.0,X'','','');
INSERT INTO "measurements" VALUES(109,3,109,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(110,3,110,'ok',0.005974,X'5857056A3178783F','','');
INSERT INTO "measurements" VALUES(111,3,111,'ok',370196480.0,X'','','');
INSERT INTO "measurements" VALUES(112,3,112,'ok',1.0,X'','','');
INSERT INTO "measurements" VALUES(113,4,113,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(114,4,114,'ok',0.0044475,X'5D8C81751C3F743F33880FECF82F703F','','');
INSERT INTO "measurements" VALUES(115,4,115,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(116,4,116,'ok',4.71700000000000070621e-03,X'82E7DEC325C76D3F82919735B1C0773F','','');
INSERT INTO "measurements" VALUES(117,5,117,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(118,5,118,'ok',0.0041475,X'33A5F5B704E06F3FAA9B8BBFED09723F','','');
INSERT INTO "measurements" VALUES(119,5,119,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(120,5,120,'ok',0.0039545,X'B727486C770F703F8A213999B855703F','','');
INSERT INTO "measurements" VALUES(121,6,121,'ok',5.30784399995809508254e-03,X'0000D4EC6300763F0000085955B0733F','','');
INSERT INTO "measurements" VALUES(122,6,122,'ok',5.87342368000236085545e-03,X'7B144E822008783FEC5124838779773F','','');
INSERT INTO "measurements" VALUES(123,6,123,'ok',1.17917399995803862111e-03,X'000000859F77543F000030058238533F','','');
INSERT INTO "measurements" VALUES(124,6,124,'ok',1.5419268000164264732e-03,X'CDCCECD29337593F66661224F5FA583F','','');
INSERT INTO "measurements" VALUES(125,6,125,'ok',9.21646833300352689294e-04,X'5455F58055334E3FAAAADA863FFC4E3F','','');
INSERT INTO "measurements" VALUES(126,6,126,'ok',1.2857777633348633009e-03,X'2DF965B618334F3F58F247F2BD1E553F','','');
INSERT INTO "measurements" VALUES(127,6,127,'ok',7.73793700000169337727e-03,X'000098FED1A9803F00009A2BED4E7F3F','','');
INSERT INTO "measurements" VALUES(128,6,128,'ok',0.00852493882993258,X'85EB4FAFBB7D813FD7A3A1A431BE7F3F','','');
INSERT INTO "measurements" VALUES(129,6,129,'ok',1.19588148543780562253e+02,X'73D2ACC43B925C40AD8AE7AE0C395F40','','');
INSERT INTO "measurements" VALUES(130,6,130,'ok',4.7835259417512224901e+02,X'73D2ACC43B927C40AD8AE7AE0C397F40','','');
INSERT INTO "measurements" VALUES(131,6,131,'ok',4.30517334757609933162e+03,X'6036A19E4112B040013E62221790B140','','');
INSERT INTO "measurements" VALUES(132,6,132,'ok',345581568.0,X'000000002099B441000000003099B441','','');
INSERT INTO "measurements" VALUES(133,6,133,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(134,6,134,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(135,6,135,'ok',0.0,X'00000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(136,7,136,'ok',6.89747300532417284557e-03,X'00007AA47A477A3F0000BAF1CB687D3F','','');
INSERT INTO "measurements" VALUES(137,7,137,'ok',8.33266132014614385736e-03,X'F628B2A254F4803FF6280CF20F02813F','','');
INSERT INTO "measurements" VALUES(138,7,138,'ok',1.30108150005980860441e-03,X'000060B724E1543F00003822A7FB553F','','');
INSERT INTO "measurements" VALUES(139,7,139,'ok',2.19453272999089663009e-03,X'0AD711FE29DA613FE17AD4BCC492613F','','');
INSERT INTO "measurements" VALUES(140,7,140,'ok',1.07662666668299311471e-03,X'5655351D6004523F5655DD071844513F','','');
INSERT INTO "measurements" VALUES(141,7,141,'ok',1.4960347566996764785e-03,X'A4704952FF88583F5F2C4978EBA4553F','','');
INSERT INTO "measurements" VALUES(142,7,142,'ok',1.02179380053257773397e-02,X'0000D667FB09853F0000866C24ED843F','','');
INSERT INTO "measurements" VALUES(143,7,143,'ok',1.22769949600365184394e-02,X'B89EDC059D01883F85EB980D051C893F','','');
INSERT INTO "measurements" VALUES(144,7,144,'ok',1.30585269859126725574e+02,X'4774BF3EE2FA6040C73BEDA125555F40','','');
INSERT INTO "measurements" VALUES(145,7,145,'ok',5.22341079436506902297e+02,X'4774BF3EE2FA8040C73BEDA125557F40','','');
INSERT INTO "measurements" VALUES(146,7,146,'ok',6.39867822309720941107e+03,X'0D2A15702A00BA40C4A1F9CF30FDB740','','');
INSERT INTO "measurements" VALUES(147,7,147,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(148,7,148,'ok',0.0,X'','','');
INSERT INTO "measurements" VALUES(149,7,149,'ok',0.0,X'00000000000000000000000000000000','','');
INSERT INTO "measurements" VALUES(150,8,150,'ok',1.11613960000340739497e-02,X'00006236C9DB863F','','{"case":"prefill-512","settings":{},"limits":{"flops_per_s":86765564729.60696,"bytes_per_s":31954355589.851948},"least_time_s":0.0003867252187497172}');
INSERT INTO "measurements" VALUES(151,8,151,'ok',1.8548729000031016767e-02,X'0000C02170FE923F','','{"case":"prefill-512","settings":{"chunk":null},"limits":{"flops_per_s":86765564729.60696,"bytes_per_s":31954355589.851948},"logprob_error":5.245208853921213e-07}');
INSERT INTO "measurements" VALUES(152,8,152,'ok',6.84277375000874599209e-04,X'0000B0E5D707483F00005088D2413B3F000004A0F147483F0000AC4936A5443F0000247DC9E2483F0000F84861163E3F00003879226C463F0000F8DBDB83493F000090638E5F443F','','{"case":"decode-512","settings":{},"limits":{"flops_per_s":86765564729.60696,"bytes_per_s":33435837175.381218},"least_time_s":2.500598371784203e-05}');
INSERT INTO "measurements" VALUES(153,8,153,'ok',1.16325962500241075758e-03,X'0000F482100F533F0000BC18866C493F0000F0517C05543F0000DA54E0DB513F00005E94FC2F533F0000B4CD65214C3F0000E6330E32533F0000AE01D535563F00005C73B3E44E3F','','{"case":"decode-512","settings":{"chunk":null},"limits":{"flops_per_s":86765564729.60696,"bytes_per_s":33435837175.381218},"logprob_error":5.245208853921213e-07}');
INSERT INTO "measurements" VALUES(154,8,154,'ok',4.72249110000575456069e-02,X'00809A10DD2DA83F','','{"case":"sparse-8000","settings":{"attn_type":"sparse","kv_cache_dtype":"fp8"},"limits":{"flops_per_s":88690019968.92247,"bytes_per_s":33435837175.381218},"least_time_s":0.0059114655762138035}');
INSERT INTO "measurements" VALUES(155,8,155,'ok',8.14505806999932246981e-01,X'00F06E7B6E10EA3F','','{"case":"sparse-8000","settings":{"chunk":null},"limits":{"flops_per_s":88690019968.92247,"bytes_per_s":33435837175.381218},"logprob_error":5.245208853921213e-07}');
INSERT INTO "measurements" VALUES(156,8,156,'ok',360398848.0,X'00000000407BB541','','{"case":"memory-8000","settings":{"attn_type":"sparse","kv_cache_dtype":"fp8"},"limits":{"flops_per_s":88690019968.92247,"bytes_per_s":33435837175.381218},"least_time_s":null}');
INSERT INTO "measurements" VALUES(157,8,157,'ok',484458496.0,X'0000000040E0BC41','','{"case":"memory-8000","settings":{"chunk":null},"limits":{"flops_per_s":88690019968.92247,"bytes_per_s":33435837175.381218},"logprob_error":5.245208853921213e-07}');
CREATE TABLE projects (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	tip TEXT,
	CONSTRAINT pk_projects PRIMARY KEY (id),
	CONSTRAINT uq_projects UNIQUE (name)
);
INSERT INTO "projects" VALUES(1,'longwatch',NULL);
INSERT INTO "projects" VALUES(2,'engine',NULL);
INSERT INTO "projects" VALUES(3,'server',NULL);
INSERT INTO "projects" VALUES(4,'longwatch-peers',NULL);
CREATE TABLE runs (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	commit_id INTEGER NOT NULL,
	machine_id INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	batch TEXT NOT NULL,
	environment TEXT NOT NULL,
	source TEXT NOT NULL,
	status TEXT NOT NULL,
	host TEXT NOT NULL,
	profile TEXT NOT NULL,
	jobs TEXT NOT NULL,
	shard TEXT NOT NULL,
	pid INTEGER,
	dirty BOOLEAN NOT NULL,
	working_tree BOOLEAN NOT NULL,
	started_at DOUBLE,
	finished_at DOUBLE,
	updated_at DOUBLE NOT NULL,
	packages TEXT NOT NULL,
	details TEXT NOT NULL,
	planned TEXT NOT NULL,
	CONSTRAINT pk_runs PRIMARY KEY (id),
	CONSTRAINT uq_runs UNIQUE (project_id, "key"),
	CONSTRAINT fk_runs_project_id FOREIGN KEY(project_id) REFERENCES projects (id),
	CONSTRAINT fk_runs_commit_id FOREIGN KEY(commit_id) REFERENCES commits (id),
	CONSTRAINT fk_runs_machine_id FOREIGN KEY(machine_id) REFERENCES machines (id)
);
INSERT INTO "runs" VALUES(1,1,1,1,'needle-076233f2c1df','','','needle','complete','','','','',NULL,0,0,1.79827806240769910812e+09,1798278062.422,1.79827806249744510651e+09,'{}','{"run_name":"lookup-sparse-83ed93"}','[]');
INSERT INTO "runs" VALUES(2,1,2,1,'01a89bae20564723a19dd6524806f1e7','ac60b5f66f364aa79aba03e1dddc7deb','checkout-py3.11','asv','complete','runner','every-suite.toml','','',6598,0,0,1.79827806367005395889e+09,1.7982780752646079064e+09,1.7982780752646079064e+09,'{"python":"3.11.7","numba":"0.68.1","numpy":"2.4.6","torch":"2.13.0+cpu","transformers":"5.27.1","triton":"3.9.0"}','{}','[["chunked_decode",{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}],["inference",{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}],["inference",{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}],["kernel_decode",{"context_length":64,"batch_size":1,"kv_cache_dtype":"fp8"}],["kernel_prefill",{"context_length":256,"kv_cache_dtype":"fp8"}],["load",{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}],["needle_job",{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}],["quality",{"model":"builtin:tiny","context_length":1024,"attn_type":"dense","kv_cache_dtype":"auto"}],["shared_prefix",{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}],["soak",{"model":"builtin:tiny","requests_per_sample":16,"num_chats":16,"turn_tokens":24,"output_tokens":4,"num_turns":8,"kv_cache_dtype":"auto"}]]');
INSERT INTO "runs" VALUES(3,2,3,1,'needle-21068e8278b7','','','needle','complete','','','','',NULL,0,0,1.79827808061112594606e+09,1798278080.633,1.79827808067564511298e+09,'{}','{"run_name":"lookup-minference-fp8-4896a9"}','[]');
INSERT INTO "runs" VALUES(4,3,4,1,'needle-accc22867932','','','needle','complete','','','','',NULL,0,0,1.79827808078936100008e+09,1798278081.067,1.79827808107728052142e+09,'{}','{"run_name":"mock-endpoint-85f4c7"}','[]');
INSERT INTO "runs" VALUES(5,3,4,1,'needle-008c4689c83b','','','needle','complete','','','','',NULL,0,0,1.79827808118493103978e+09,1798278081.314,1.79827808132522630694e+09,'{}','{"run_name":"mock-endpoint-together-11c2e8"}','[]');
INSERT INTO "runs" VALUES(6,3,4,1,'8155dac1a4af4520805ab7bd5ff8e3d2','','','load','complete','runner','','','',6571,0,0,1.79827808143607211117e+09,1.7982780815175833702e+09,1.7982780815175833702e+09,'{}','{}','[["endpoint",{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}]]');
INSERT INTO "runs" VALUES(7,3,4,2,'70d4a5b15d334350b5c9cec5930fa3df','','','load','complete','runner','','','',6571,0,0,1.79827808156954193109e+09,1.79827808167757987973e+09,1.79827808167757987973e+09,'{}','{}','[["endpoint",{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}]]');
INSERT INTO "runs" VALUES(8,4,5,1,'bf04dbe0ad154177b3bb01acd1fb6395','','1 threads','peers','complete','runner','','','',6669,0,0,1.79827809461911702158e+09,1.79827810554493308062e+09,1.79827810554493308062e+09,'{"torch":"2.13.0+cpu","numba":"0.68.1","transformers":"5.27.1"}','{}','[]');
CREATE TABLE series (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	machine_id INTEGER NOT NULL,
	environment TEXT NOT NULL,
	"key" TEXT NOT NULL,
	benchmark TEXT NOT NULL,
	params TEXT NOT NULL,
	version TEXT NOT NULL,
	unit TEXT NOT NULL,
	kind TEXT NOT NULL,
	suite TEXT NOT NULL,
	name TEXT NOT NULL,
	higher_is_better BOOLEAN NOT NULL,
	revision INTEGER NOT NULL,
	CONSTRAINT pk_series PRIMARY KEY (id),
	CONSTRAINT uq_series UNIQUE (project_id, machine_id, environment, "key"),
	CONSTRAINT fk_series_project_id FOREIGN KEY(project_id) REFERENCES projects (id),
	CONSTRAINT fk_series_machine_id FOREIGN KEY(machine_id) REFERENCES machines (id)
);
INSERT INTO "series" VALUES(1,1,1,'','64435aeb0d85620ca1cdfa1e2981c11a','needle.accuracy','{"model":"builtin:lookup","context_length":256,"depth_percent":0,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(2,1,1,'','b0b3d5633f76758ac8118e779791f9d7','needle.time_to_first_token','{"model":"builtin:lookup","context_length":256,"depth_percent":0,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','seconds','latency','needle','time_to_first_token',0,1);
INSERT INTO "series" VALUES(3,1,1,'','4bd43253b275960aa291b7ac27d146d8','needle.peak_memory','{"model":"builtin:lookup","context_length":256,"depth_percent":0,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','bytes','memory','needle','peak_memory',0,1);
INSERT INTO "series" VALUES(4,1,1,'','cfb8ab3d70469cace38a94cd6d67fb7a','needle.accuracy','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(5,1,1,'','aa6534c67379968e8187b861e9cfc488','needle.cold_time_to_first_token','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','seconds','latency','needle','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(6,1,1,'','b55bc1ef7b1cc1abaed3a004407c274a','needle.peak_memory','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','bytes','memory','needle','peak_memory',0,1);
INSERT INTO "series" VALUES(7,1,1,'','0c78702c97cd9b350986923cfc4b664c','needle.density','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"sparse","kv_cache_dtype":"auto"}','1','fraction','data_counter','needle','density',0,1);
INSERT INTO "series" VALUES(8,1,1,'checkout-py3.11','ff8ffc3f0122d263ffc86fe89d02cc1b','probe.interpreter','{}','1','seconds','probe','probe','interpreter',0,1);
INSERT INTO "series" VALUES(9,1,1,'checkout-py3.11','f81b9072099058b970fb33b377aa6323','probe.compute','{}','1','seconds','probe','probe','compute',0,1);
INSERT INTO "series" VALUES(10,1,1,'checkout-py3.11','153f0f11047aa5cb9c1516eb94a63aef','probe.memory','{}','1','seconds','probe','probe','memory',0,1);
INSERT INTO "series" VALUES(11,1,1,'checkout-py3.11','f2886139b5ab17f8087e41f9138b4374','chunked_decode.decode_latency_p50','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','seconds','latency','chunked_decode','decode_latency_p50',0,1);
INSERT INTO "series" VALUES(12,1,1,'checkout-py3.11','b1956edc1ad99a530af812f3f17433b0','chunked_decode.decode_latency_p99','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','seconds','latency','chunked_decode','decode_latency_p99',0,1);
INSERT INTO "series" VALUES(13,1,1,'checkout-py3.11','e67777b994e7ddd1bf2e0a59ab9425bd','chunked_decode.time_to_first_token','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','seconds','latency','chunked_decode','time_to_first_token',0,1);
INSERT INTO "series" VALUES(14,1,1,'checkout-py3.11','4bec75c2bb6c8ad43913e18b55fd16e3','chunked_decode.steps','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','count','counter','chunked_decode','steps',0,1);
INSERT INTO "series" VALUES(15,1,1,'checkout-py3.11','e821ece47c6480be31cc6a9a7ec2ce42','chunked_decode.peak_memory','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','bytes','memory','chunked_decode','peak_memory',0,1);
INSERT INTO "series" VALUES(16,1,1,'checkout-py3.11','0873f0b0b443ab3d8be644d7720b8064','chunked_decode.output_error','{"model":"builtin:tiny","context_length":64,"num_decoders":4,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512}','1-7b7b7f48','relative error','check','chunked_decode','output_error',0,1);
INSERT INTO "series" VALUES(17,1,1,'checkout-py3.11','3ebc6724fcb2205b2ad86fff7805146e','inference.time_to_first_token','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','latency','inference','time_to_first_token',0,1);
INSERT INTO "series" VALUES(18,1,1,'checkout-py3.11','d366941bc98879e967d38246e29de49c','inference.time_to_first_token.index','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.index',0,1);
INSERT INTO "series" VALUES(19,1,1,'checkout-py3.11','b8f3a20a985e26ff803fe5d424d70e95','inference.time_to_first_token.attention','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.attention',0,1);
INSERT INTO "series" VALUES(20,1,1,'checkout-py3.11','ba45cb9e7ba7ccae306b2f5ad4bf28d6','inference.time_to_first_token.kv_write','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.kv_write',0,1);
INSERT INTO "series" VALUES(21,1,1,'checkout-py3.11','0cffc6da90e9d1233fe99692e3c30ccf','inference.time_to_first_token.linear','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.linear',0,1);
INSERT INTO "series" VALUES(22,1,1,'checkout-py3.11','bdf8b50850f4590a0946bc6ba318fe62','inference.time_to_first_token.sampling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.sampling',0,1);
INSERT INTO "series" VALUES(23,1,1,'checkout-py3.11','0cd4eb9b464a7ec62653c30b95019e35','inference.time_to_first_token.scheduling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.scheduling',0,1);
INSERT INTO "series" VALUES(24,1,1,'checkout-py3.11','ac97e5ac2b5630c1791a4dc1ad9c445b','inference.time_to_first_token.other','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.other',0,1);
INSERT INTO "series" VALUES(25,1,1,'checkout-py3.11','1f623b107b6aea1b2029dec8d5bea30d','inference.time_per_output_token','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','latency','inference','time_per_output_token',0,1);
INSERT INTO "series" VALUES(26,1,1,'checkout-py3.11','7550b752b45db98896d352ecd77eb4ee','inference.time_per_output_token.index','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.index',0,1);
INSERT INTO "series" VALUES(27,1,1,'checkout-py3.11','2aa193abf5fc46413938a931fa5cbcb4','inference.time_per_output_token.attention','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.attention',0,1);
INSERT INTO "series" VALUES(28,1,1,'checkout-py3.11','d9802572842ea2eeae49d08cd7c656f3','inference.time_per_output_token.kv_write','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.kv_write',0,1);
INSERT INTO "series" VALUES(29,1,1,'checkout-py3.11','edfe851960679e79bb868d7a0fc6201f','inference.time_per_output_token.linear','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.linear',0,1);
INSERT INTO "series" VALUES(30,1,1,'checkout-py3.11','f55210c0502d8f5a81b5313c39060688','inference.time_per_output_token.sampling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.sampling',0,1);
INSERT INTO "series" VALUES(31,1,1,'checkout-py3.11','ce5d7b63a6354f90bec457e76bac58b5','inference.time_per_output_token.scheduling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.scheduling',0,1);
INSERT INTO "series" VALUES(32,1,1,'checkout-py3.11','a3ba9110745a22cb7b5f70c657196eee','inference.time_per_output_token.other','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.other',0,1);
INSERT INTO "series" VALUES(33,1,1,'checkout-py3.11','3563e870877a1f1a0a36e4193871d0a7','inference.peak_memory','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','bytes','memory','inference','peak_memory',0,1);
INSERT INTO "series" VALUES(34,1,1,'checkout-py3.11','05587b59d58be307fd5ba5eb1a2eb365','inference.kv_bytes','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','bytes','counter','inference','kv_bytes',0,1);
INSERT INTO "series" VALUES(35,1,1,'checkout-py3.11','532c50f66766d60cc18d4974fae4695d','inference.steps','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','counter','inference','steps',0,1);
INSERT INTO "series" VALUES(36,1,1,'checkout-py3.11','e080a017db837ffb1b27be55d3a9a802','inference.computed_tokens','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','counter','inference','computed_tokens',0,1);
INSERT INTO "series" VALUES(37,1,1,'checkout-py3.11','183c1829f07a11c8901c928dfb63b618','inference.attention_pairs','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','counter','inference','attention_pairs',0,1);
INSERT INTO "series" VALUES(38,1,1,'checkout-py3.11','fb6057d6aa798022da41b5bd1838bc06','inference.output_error','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','relative error','check','inference','output_error',0,1);
INSERT INTO "series" VALUES(39,1,1,'checkout-py3.11','1e02475710106e573330f4ef9d9615b3','inference.time_to_first_token','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','latency','inference','time_to_first_token',0,1);
INSERT INTO "series" VALUES(40,1,1,'checkout-py3.11','e12e322a36d29af700e7cae052402aa1','inference.time_to_first_token.index','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.index',0,1);
INSERT INTO "series" VALUES(41,1,1,'checkout-py3.11','2af333fc18801085f177c8a6996cad5d','inference.time_to_first_token.attention','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.attention',0,1);
INSERT INTO "series" VALUES(42,1,1,'checkout-py3.11','e2854582085e630653dda6828ca74f6c','inference.time_to_first_token.kv_write','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.kv_write',0,1);
INSERT INTO "series" VALUES(43,1,1,'checkout-py3.11','f887a109a8ebb5e2687a7cd315fbf96f','inference.time_to_first_token.linear','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.linear',0,1);
INSERT INTO "series" VALUES(44,1,1,'checkout-py3.11','8d1379e4fd8a8b15479161358cf2a891','inference.time_to_first_token.sampling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.sampling',0,1);
INSERT INTO "series" VALUES(45,1,1,'checkout-py3.11','5b1bbd00504f94b3c0942e64002b409f','inference.time_to_first_token.scheduling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.scheduling',0,1);
INSERT INTO "series" VALUES(46,1,1,'checkout-py3.11','0294a995072abbde8d13da473a3a6680','inference.time_to_first_token.other','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_to_first_token.other',0,1);
INSERT INTO "series" VALUES(47,1,1,'checkout-py3.11','b81ba26d8a6dc97bae6a260c246700a3','inference.time_per_output_token','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','latency','inference','time_per_output_token',0,1);
INSERT INTO "series" VALUES(48,1,1,'checkout-py3.11','0a0029ffa094b94fe900e85cac73ae68','inference.time_per_output_token.index','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.index',0,1);
INSERT INTO "series" VALUES(49,1,1,'checkout-py3.11','2066a957ff8490ce544b980895a7c6ac','inference.time_per_output_token.attention','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.attention',0,1);
INSERT INTO "series" VALUES(50,1,1,'checkout-py3.11','b6f20a7f168ffef84befe3ca0b02d6b2','inference.time_per_output_token.kv_write','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.kv_write',0,1);
INSERT INTO "series" VALUES(51,1,1,'checkout-py3.11','5fb364c5834a20ba7ea9077681300f97','inference.time_per_output_token.linear','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.linear',0,1);
INSERT INTO "series" VALUES(52,1,1,'checkout-py3.11','7297778b4c0a39a01704323835fc9cd5','inference.time_per_output_token.sampling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.sampling',0,1);
INSERT INTO "series" VALUES(53,1,1,'checkout-py3.11','6bb4b57a849fa12659766499c041b007','inference.time_per_output_token.scheduling','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.scheduling',0,1);
INSERT INTO "series" VALUES(54,1,1,'checkout-py3.11','99eb32d592d0516146b13dccab2a4cc0','inference.time_per_output_token.other','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','seconds','phase','inference','time_per_output_token.other',0,1);
INSERT INTO "series" VALUES(55,1,1,'checkout-py3.11','0e15ca6e985e62d99185068c059883d5','inference.peak_memory','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','bytes','memory','inference','peak_memory',0,1);
INSERT INTO "series" VALUES(56,1,1,'checkout-py3.11','962ec3ca45b853233768f4fbb1b55a69','inference.kv_bytes','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','bytes','counter','inference','kv_bytes',0,1);
INSERT INTO "series" VALUES(57,1,1,'checkout-py3.11','398b9eda78102c4589019210add8bb63','inference.steps','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','counter','inference','steps',0,1);
INSERT INTO "series" VALUES(58,1,1,'checkout-py3.11','6114e66cf45753acef1db88de0dbb55b','inference.computed_tokens','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','counter','inference','computed_tokens',0,1);
INSERT INTO "series" VALUES(59,1,1,'checkout-py3.11','57d7255b3913ff929647a2e1266e1a4d','inference.attention_pairs','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','count','data_counter','inference','attention_pairs',0,1);
INSERT INTO "series" VALUES(60,1,1,'checkout-py3.11','f66caa4040bd2e70e2e5658634196e7f','inference.output_error','{"model":"builtin:tiny","context_length":64,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"auto","chunk_size":512,"output_tokens":16}','1-7b7b7f48','relative error','check','inference','output_error',0,1);
INSERT INTO "series" VALUES(61,1,1,'checkout-py3.11','87f908737796a1c9eba49b5b0623df00','kernel_decode.time','{"context_length":64,"batch_size":1,"kv_cache_dtype":"fp8"}','1','seconds','latency','kernel_decode','time',0,1);
INSERT INTO "series" VALUES(62,1,1,'checkout-py3.11','79b314bccedacaf9009c1582a4cfff2f','kernel_decode.torch_time','{"context_length":64,"batch_size":1,"kv_cache_dtype":"fp8"}','1','seconds','latency','kernel_decode','torch_time',0,1);
INSERT INTO "series" VALUES(63,1,1,'checkout-py3.11','ea468f86271f81402a4ad5a23c36fe9f','kernel_decode.byte_rate','{"context_length":64,"batch_size":1,"kv_cache_dtype":"fp8"}','1','bytes/s','throughput','kernel_decode','byte_rate',1,1);
INSERT INTO "series" VALUES(64,1,1,'checkout-py3.11','684d05df5517d0d5e1538663d27afc2f','kernel_decode.output_error','{"context_length":64,"batch_size":1,"kv_cache_dtype":"fp8"}','1','relative error','check','kernel_decode','output_error',0,1);
INSERT INTO "series" VALUES(65,1,1,'checkout-py3.11','ef4e584706f926593543d9bc642242b5','kernel_prefill.dense_time','{"context_length":256,"kv_cache_dtype":"fp8"}','1','seconds','latency','kernel_prefill','dense_time',0,1);
INSERT INTO "series" VALUES(66,1,1,'checkout-py3.11','c82fb77538cee44668a54f35403a8266','kernel_prefill.sparse_time','{"context_length":256,"kv_cache_dtype":"fp8"}','1','seconds','latency','kernel_prefill','sparse_time',0,1);
INSERT INTO "series" VALUES(67,1,1,'checkout-py3.11','157c41b475d07b3edece284fd698274b','kernel_prefill.torch_time','{"context_length":256,"kv_cache_dtype":"fp8"}','1','seconds','latency','kernel_prefill','torch_time',0,1);
INSERT INTO "series" VALUES(68,1,1,'checkout-py3.11','4782d7a319527838c99301b7f73ac3e9','kernel_prefill.dense_flop_rate','{"context_length":256,"kv_cache_dtype":"fp8"}','1','FLOP/s','throughput','kernel_prefill','dense_flop_rate',1,1);
INSERT INTO "series" VALUES(69,1,1,'checkout-py3.11','056b278f39ed5da749011ebcb29633e3','kernel_prefill.sparse_flop_rate','{"context_length":256,"kv_cache_dtype":"fp8"}','1','FLOP/s','throughput','kernel_prefill','sparse_flop_rate',1,1);
INSERT INTO "series" VALUES(70,1,1,'checkout-py3.11','ef5211b10a503e619e685cfcc5f92ebb','kernel_prefill.density','{"context_length":256,"kv_cache_dtype":"fp8"}','1','fraction','data_counter','kernel_prefill','density',0,1);
INSERT INTO "series" VALUES(71,1,1,'checkout-py3.11','10095e37f31e8aad7ef8e8442afc4258','kernel_prefill.output_error','{"context_length":256,"kv_cache_dtype":"fp8"}','1','relative error','check','kernel_prefill','output_error',0,1);
INSERT INTO "series" VALUES(72,1,1,'checkout-py3.11','291567ac7d2bfae39d76a67d89b0128c','load.total_time','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','latency','load','total_time',0,1);
INSERT INTO "series" VALUES(73,1,1,'checkout-py3.11','3419e6b6e8a269b80b6b045f76db5997','load.total_time.index','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.index',0,1);
INSERT INTO "series" VALUES(74,1,1,'checkout-py3.11','adbe5f8e8c80066ffe4c5209f4598c0b','load.total_time.attention','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.attention',0,1);
INSERT INTO "series" VALUES(75,1,1,'checkout-py3.11','3da8b7c64cc174419b1e5efc98c5e8f9','load.total_time.kv_write','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.kv_write',0,1);
INSERT INTO "series" VALUES(76,1,1,'checkout-py3.11','98fb284c46e1d1d8311343197c483dd6','load.total_time.linear','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.linear',0,1);
INSERT INTO "series" VALUES(77,1,1,'checkout-py3.11','db634e82add2f9f811d0b7a588ea9c39','load.total_time.sampling','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.sampling',0,1);
INSERT INTO "series" VALUES(78,1,1,'checkout-py3.11','f7aee4c5c780828dc3442cf571b0e6b7','load.total_time.scheduling','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.scheduling',0,1);
INSERT INTO "series" VALUES(79,1,1,'checkout-py3.11','83d5acf8e1d21f7a44d32b7fcaced314','load.total_time.other','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','phase','load','total_time.other',0,1);
INSERT INTO "series" VALUES(80,1,1,'checkout-py3.11','78468319f46baa75d9c41de69c9fd130','load.time_to_first_token','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','seconds','latency','load','time_to_first_token',0,1);
INSERT INTO "series" VALUES(81,1,1,'checkout-py3.11','5b1608d2a5a907186442ad9459287761','load.peak_memory','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','bytes','memory','load','peak_memory',0,1);
INSERT INTO "series" VALUES(82,1,1,'checkout-py3.11','7d8264fd2c80f17257e354de563e670c','load.steps','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','count','counter','load','steps',0,1);
INSERT INTO "series" VALUES(83,1,1,'checkout-py3.11','24d078fd14a63cd7beca331d20e603bb','load.computed_tokens','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','count','counter','load','computed_tokens',0,1);
INSERT INTO "series" VALUES(84,1,1,'checkout-py3.11','b86439d30676f243ed07fb0e3d93d071','load.preemptions','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','count','counter','load','preemptions',0,1);
INSERT INTO "series" VALUES(85,1,1,'checkout-py3.11','ac6dd1b86ea750fb07fdf8e0839fa625','load.output_error','{"model":"builtin:tiny","num_requests":2,"input_tokens":32,"output_tokens":2,"max_num_seqs":256,"chunk_size":512,"kv_cache_dtype":"auto","pool_percent":100}','1-7b7b7f48','relative error','check','load','output_error',0,1);
INSERT INTO "series" VALUES(86,1,1,'checkout-py3.11','7ab78aebe94f3ef5b1e76965ca8c9aa3','needle_job.accuracy','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','fraction','accuracy','needle_job','accuracy',1,1);
INSERT INTO "series" VALUES(87,1,1,'checkout-py3.11','f2e76ce959b7369c762953416c54d8a8','needle_job.accuracy_at_depth_10','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','fraction','accuracy','needle_job','accuracy_at_depth_10',1,1);
INSERT INTO "series" VALUES(88,1,1,'checkout-py3.11','e5b90b6e82963a877f53ddbfc1d33207','needle_job.accuracy_at_depth_50','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','fraction','accuracy','needle_job','accuracy_at_depth_50',1,1);
INSERT INTO "series" VALUES(89,1,1,'checkout-py3.11','506b09f7c0c0dda519b84abe73cd9e44','needle_job.accuracy_at_depth_90','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','fraction','accuracy','needle_job','accuracy_at_depth_90',1,1);
INSERT INTO "series" VALUES(90,1,1,'checkout-py3.11','2f46b3f1f0ab3e2fb3cd1912e4ed9aa2','needle_job.cold_time_to_first_token','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','seconds','latency','needle_job','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(91,1,1,'checkout-py3.11','9518ea2d16f201914530477ad89a8a18','needle_job.peak_memory','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','bytes','memory','needle_job','peak_memory',0,1);
INSERT INTO "series" VALUES(92,1,1,'checkout-py3.11','9080ded9e7ba40312c403828082c91e4','needle_job.density','{"model":"builtin:lookup","context_length":256,"attn_type":"dense","kv_cache_dtype":"auto","offload":"off"}','1-7b7b7f48','fraction','data_counter','needle_job','density',0,1);
INSERT INTO "series" VALUES(93,1,1,'checkout-py3.11','453410524853227f83c2cdcbd027ee0e','quality.kl_divergence','{"model":"builtin:tiny","context_length":1024,"attn_type":"dense","kv_cache_dtype":"auto"}','1-7b7b7f48','nats','accuracy','quality','kl_divergence',0,1);
INSERT INTO "series" VALUES(94,1,1,'checkout-py3.11','218fb949f1d009b1d473bb523327c3b2','quality.perplexity_ratio','{"model":"builtin:tiny","context_length":1024,"attn_type":"dense","kv_cache_dtype":"auto"}','1-7b7b7f48','ratio','accuracy','quality','perplexity_ratio',0,1);
INSERT INTO "series" VALUES(95,1,1,'checkout-py3.11','048f31df18cc0ad8c44570ec367f10d1','quality.density','{"model":"builtin:tiny","context_length":1024,"attn_type":"dense","kv_cache_dtype":"auto"}','1-7b7b7f48','fraction','data_counter','quality','density',0,1);
INSERT INTO "series" VALUES(96,1,1,'checkout-py3.11','a78b8ae0799601caf8a9383c2ffa7581','shared_prefix.time_to_first_token','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','seconds','latency','shared_prefix','time_to_first_token',0,1);
INSERT INTO "series" VALUES(97,1,1,'checkout-py3.11','50501f77fdbbecde9143090f519582c1','shared_prefix.cold_time_to_first_token','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','seconds','latency','shared_prefix','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(98,1,1,'checkout-py3.11','881b73fee2d9f3225c9baf482a0d8692','shared_prefix.hit_rate','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','fraction','counter','shared_prefix','hit_rate',1,1);
INSERT INTO "series" VALUES(99,1,1,'checkout-py3.11','c0db6478942121a3810f09052ee0bf6c','shared_prefix.computed_tokens','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','count','counter','shared_prefix','computed_tokens',0,1);
INSERT INTO "series" VALUES(100,1,1,'checkout-py3.11','8cd95d1f1a16ab74c94d42e7363f2461','shared_prefix.peak_memory','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','bytes','memory','shared_prefix','peak_memory',0,1);
INSERT INTO "series" VALUES(101,1,1,'checkout-py3.11','80d6284a3e6c553cff8b6f33564c07c0','shared_prefix.output_error','{"model":"builtin:tiny","prefix_tokens":32,"suffix_tokens":16,"num_prefixes":1,"requests_per_prefix":5,"attn_type":"dense","kv_cache_dtype":"auto","output_tokens":16}','1-7b7b7f48','relative error','check','shared_prefix','output_error',0,1);
INSERT INTO "series" VALUES(102,1,1,'checkout-py3.11','d50066d75fc21a921fe4260f8790d131','soak.memory_growth_per_1000_requests','{"model":"builtin:tiny","requests_per_sample":16,"num_chats":16,"turn_tokens":24,"output_tokens":4,"num_turns":8,"kv_cache_dtype":"auto"}','1-7b7b7f48','bytes','memory','soak','memory_growth_per_1000_requests',0,1);
INSERT INTO "series" VALUES(103,1,1,'checkout-py3.11','c2bafd0188652f82ab146c85f4efefe7','soak.time_per_request','{"model":"builtin:tiny","requests_per_sample":16,"num_chats":16,"turn_tokens":24,"output_tokens":4,"num_turns":8,"kv_cache_dtype":"auto"}','1-7b7b7f48','seconds','latency','soak','time_per_request',0,1);
INSERT INTO "series" VALUES(104,1,1,'checkout-py3.11','112ba3aedf678f57473c963acbf71a48','soak.peak_memory','{"model":"builtin:tiny","requests_per_sample":16,"num_chats":16,"turn_tokens":24,"output_tokens":4,"num_turns":8,"kv_cache_dtype":"auto"}','1-7b7b7f48','bytes','memory','soak','peak_memory',0,1);
INSERT INTO "series" VALUES(105,1,1,'checkout-py3.11','5e6d0af92418b2210da8b8461b5b4f9a','soak.output_error','{"model":"builtin:tiny","requests_per_sample":16,"num_chats":16,"turn_tokens":24,"output_tokens":4,"num_turns":8,"kv_cache_dtype":"auto"}','1-7b7b7f48','relative error','check','soak','output_error',0,1);
INSERT INTO "series" VALUES(106,2,1,'','65d3e57ec8e99b0f593cbbf909861376','needle.accuracy','{"model":"builtin:lookup","context_length":256,"depth_percent":12.5,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(107,2,1,'','6e61c2c81270396bfdbe99527bc83a9b','needle.time_to_first_token','{"model":"builtin:lookup","context_length":256,"depth_percent":12.5,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','seconds','latency','needle','time_to_first_token',0,1);
INSERT INTO "series" VALUES(108,2,1,'','2b1da67e21676f117c9c1902a17bccb6','needle.peak_memory','{"model":"builtin:lookup","context_length":256,"depth_percent":12.5,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','bytes','memory','needle','peak_memory',0,1);
INSERT INTO "series" VALUES(109,2,1,'','76edb42eda9776f2df28bb52a377cd56','needle.accuracy','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(110,2,1,'','ae059a1cb8b5ac82c0e0cb833609fb3e','needle.cold_time_to_first_token','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','seconds','latency','needle','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(111,2,1,'','89ce1b5027bbd94b8652c7be03cc3287','needle.peak_memory','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','bytes','memory','needle','peak_memory',0,1);
INSERT INTO "series" VALUES(112,2,1,'','c9af9d6963a211def7f0d7113c16d1ea','needle.density','{"model":"builtin:lookup","context_length":256,"depth_percent":100,"rounds":1,"attn_type":"minference","kv_cache_dtype":"fp8","offload":"on","sparse_config":"{\"min_length\":4096}","pattern":"ecae1ca0ae78","device":"cpu","chunk_size":512}','1','fraction','data_counter','needle','density',0,1);
INSERT INTO "series" VALUES(113,3,1,'','870db652e2af8a28e2feff4666aeae3d','needle.accuracy','{"model":"mock","context_length":256,"depth_percent":25,"rounds":2,"endpoint":"chat"}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(114,3,1,'','ddfcf42579e881285315f2454b5b6ab5','needle.time_to_first_token','{"model":"mock","context_length":256,"depth_percent":25,"rounds":2,"endpoint":"chat"}','1','seconds','latency','needle','time_to_first_token',0,1);
INSERT INTO "series" VALUES(115,3,1,'','48161e872980b6bddfcf894ab74bcbad','needle.accuracy','{"model":"mock","context_length":256,"depth_percent":50,"rounds":2,"endpoint":"chat"}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(116,3,1,'','7f7ab131415c668239a7a3da89d67710','needle.cold_time_to_first_token','{"model":"mock","context_length":256,"depth_percent":50,"rounds":2,"endpoint":"chat"}','1','seconds','latency','needle','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(117,3,1,'','096b56d074c49fce65889893f7621376','needle.accuracy','{"model":"mock","context_length":256,"depth_percent":25,"rounds":2,"endpoint":"completions","haystack":"cc9a9b86359f","together":"25,50","max_tokens":8}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(118,3,1,'','40c153066904c32f16aa40409c1daade','needle.time_to_first_token','{"model":"mock","context_length":256,"depth_percent":25,"rounds":2,"endpoint":"completions","haystack":"cc9a9b86359f","together":"25,50","max_tokens":8}','1','seconds','latency','needle','time_to_first_token',0,1);
INSERT INTO "series" VALUES(119,3,1,'','c09a1d8f88deec6a3bdc7b0dc2d526b0','needle.accuracy','{"model":"mock","context_length":256,"depth_percent":50,"rounds":2,"endpoint":"completions","haystack":"cc9a9b86359f","together":"25,50","max_tokens":8}','1','fraction','accuracy','needle','accuracy',1,1);
INSERT INTO "series" VALUES(120,3,1,'','6330a47d6972b0a53ee92d8604a68279','needle.cold_time_to_first_token','{"model":"mock","context_length":256,"depth_percent":50,"rounds":2,"endpoint":"completions","haystack":"cc9a9b86359f","together":"25,50","max_tokens":8}','1','seconds','latency','needle','cold_time_to_first_token',0,1);
INSERT INTO "series" VALUES(121,3,1,'','a42326f32f8c8c33a9023aef3c6e05e4','endpoint.time_to_first_token_p50','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','time_to_first_token_p50',0,1);
INSERT INTO "series" VALUES(122,3,1,'','c32d015a43ddc5787cfa2477ca761d78','endpoint.time_to_first_token_p99','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','time_to_first_token_p99',0,1);
INSERT INTO "series" VALUES(123,3,1,'','35b67c862021b5b34ed1cad261d45df2','endpoint.inter_token_time_p50','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','inter_token_time_p50',0,1);
INSERT INTO "series" VALUES(124,3,1,'','1c45290680cd843804ff67fb9deebfaf','endpoint.inter_token_time_p99','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','inter_token_time_p99',0,1);
INSERT INTO "series" VALUES(125,3,1,'','f800cde505923d0b937c1dc6b222f3b0','endpoint.time_per_output_token_p50','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','time_per_output_token_p50',0,1);
INSERT INTO "series" VALUES(126,3,1,'','a3d93b1342546ab5be26aea6ae0cb929','endpoint.time_per_output_token_p99','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','time_per_output_token_p99',0,1);
INSERT INTO "series" VALUES(127,3,1,'','d3e12e339f179f20c2d082fe590a895d','endpoint.end_to_end_time_p50','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','end_to_end_time_p50',0,1);
INSERT INTO "series" VALUES(128,3,1,'','58a980da454dd4e993abfb78e315ec2a','endpoint.end_to_end_time_p99','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','seconds','latency','endpoint','end_to_end_time_p99',0,1);
INSERT INTO "series" VALUES(129,3,1,'','6de7385e28dfc6548148fa88cd350a93','endpoint.request_throughput','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','requests/s','throughput','endpoint','request_throughput',1,1);
INSERT INTO "series" VALUES(130,3,1,'','9dee0ee12a92302e0c9b78f671cd1a30','endpoint.output_throughput','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','tokens/s','throughput','endpoint','output_throughput',1,1);
INSERT INTO "series" VALUES(131,3,1,'','6c5a87b9165c0a8b7ebfade06eeb1680','endpoint.total_token_throughput','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','tokens/s','throughput','endpoint','total_token_throughput',1,1);
INSERT INTO "series" VALUES(132,3,1,'','25f5922b3cf9141bd69fd84bc87a6043','endpoint.peak_memory','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','bytes','memory','endpoint','peak_memory',0,1);
INSERT INTO "series" VALUES(133,3,1,'','f3370b2fd37057e5bba33fb01cee61c1','endpoint.errors','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','count','counter','endpoint','errors',0,1);
INSERT INTO "series" VALUES(134,3,1,'','e80057509816d4851f80a7ab2992434e','endpoint.truncated','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','count','counter','endpoint','truncated',0,1);
INSERT INTO "series" VALUES(135,3,1,'','9a2d278f7a4963ee95b26e81362110f0','endpoint.rejected','{"model":"mock","api":"completions","context_length":32,"output_tokens":4,"concurrency":1}','1','%','other','endpoint','rejected',0,1);
INSERT INTO "series" VALUES(136,3,2,'','6d6cb7e634bdd770b112d3f699c0b822','endpoint.time_to_first_token_p50','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','time_to_first_token_p50',0,1);
INSERT INTO "series" VALUES(137,3,2,'','2c7282769eac008293ac9d0313796526','endpoint.time_to_first_token_p99','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','time_to_first_token_p99',0,1);
INSERT INTO "series" VALUES(138,3,2,'','6241c5bd65c213652c1aa6b34bb5bebe','endpoint.inter_token_time_p50','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','inter_token_time_p50',0,1);
INSERT INTO "series" VALUES(139,3,2,'','514921ba428acff6b2ef97b5972dc612','endpoint.inter_token_time_p99','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','inter_token_time_p99',0,1);
INSERT INTO "series" VALUES(140,3,2,'','b75a06e4a33d3c8eda6ff433b1beacf9','endpoint.time_per_output_token_p50','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','time_per_output_token_p50',0,1);
INSERT INTO "series" VALUES(141,3,2,'','79c3e85cd8fec9932771ab92d2343c15','endpoint.time_per_output_token_p99','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','time_per_output_token_p99',0,1);
INSERT INTO "series" VALUES(142,3,2,'','66acde9d61e87e9700cfe4921ad7787c','endpoint.end_to_end_time_p50','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','end_to_end_time_p50',0,1);
INSERT INTO "series" VALUES(143,3,2,'','809090f9427700703baa982afe3558ca','endpoint.end_to_end_time_p99','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','seconds','latency','endpoint','end_to_end_time_p99',0,1);
INSERT INTO "series" VALUES(144,3,2,'','767572d523a4aa1658a3dd430a4582dc','endpoint.request_throughput','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','requests/s','throughput','endpoint','request_throughput',1,1);
INSERT INTO "series" VALUES(145,3,2,'','b98519bc54a473b27166f19e936f65ae','endpoint.output_throughput','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','tokens/s','throughput','endpoint','output_throughput',1,1);
INSERT INTO "series" VALUES(146,3,2,'','a57373ce91357450f82b1114cd575f43','endpoint.total_token_throughput','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','tokens/s','throughput','endpoint','total_token_throughput',1,1);
INSERT INTO "series" VALUES(147,3,2,'','4db8c2bcdb0ec0f6a72bd505b9b0e307','endpoint.errors','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','count','counter','endpoint','errors',0,1);
INSERT INTO "series" VALUES(148,3,2,'','06424adbc2494092e0ef563040b21659','endpoint.truncated','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','count','counter','endpoint','truncated',0,1);
INSERT INTO "series" VALUES(149,3,2,'','d0bf5c0beae91127078f7a0ee3cbe090','endpoint.rejected','{"model":"mock","api":"chat","context_length":32,"output_tokens":4,"request_rate":200,"max_concurrency":2,"seed":1,"num_requests":2,"shared_prefix":16,"turns":2,"turn_tokens":16,"ignore_eos":false,"extra_body":"d22e66c0"}','1','%','other','endpoint','rejected',0,1);
INSERT INTO "series" VALUES(150,4,1,'1 threads','ea64ad7cc1d53a395fb75a64ec1afb9b','peers.time_to_first_token','{"model":"tiny","engine":"longwatch","context_length":512,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','seconds','latency','peers','time_to_first_token',0,1);
INSERT INTO "series" VALUES(151,4,1,'1 threads','1f4bec8c09b8e655fda0a36d557aec63','peers.time_to_first_token','{"model":"tiny","engine":"transformers","context_length":512,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','seconds','latency','peers','time_to_first_token',0,1);
INSERT INTO "series" VALUES(152,4,1,'1 threads','84fb6bd8e9802f0b5846d2e19990b431','peers.time_per_output_token','{"model":"tiny","engine":"longwatch","context_length":512,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','seconds','latency','peers','time_per_output_token',0,1);
INSERT INTO "series" VALUES(153,4,1,'1 threads','6a219a3f41549802c2c2c4d103cc4bc6','peers.time_per_output_token','{"model":"tiny","engine":"transformers","context_length":512,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','seconds','latency','peers','time_per_output_token',0,1);
INSERT INTO "series" VALUES(154,4,1,'1 threads','8e8bea74631b9c27ba56c6e864224944','peers.time_to_first_token','{"model":"tiny","engine":"longwatch","context_length":8000,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"fp8"}','','seconds','latency','peers','time_to_first_token',0,1);
INSERT INTO "series" VALUES(155,4,1,'1 threads','f5ae89270032777ab34f94e78fff0453','peers.time_to_first_token','{"model":"tiny","engine":"transformers","context_length":8000,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','seconds','latency','peers','time_to_first_token',0,1);
INSERT INTO "series" VALUES(156,4,1,'1 threads','96fc69f327b540bf9c4b1f498e07ccde','peers.peak_memory','{"model":"tiny","engine":"longwatch","context_length":8000,"batch_size":1,"attn_type":"sparse","kv_cache_dtype":"fp8"}','','bytes','memory','peers','peak_memory',0,1);
INSERT INTO "series" VALUES(157,4,1,'1 threads','173baace57155840e6b6a3ea1578463f','peers.peak_memory','{"model":"tiny","engine":"transformers","context_length":8000,"batch_size":1,"attn_type":"dense","kv_cache_dtype":"auto"}','','bytes','memory','peers','peak_memory',0,1);
CREATE TABLE triage (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	commit_hash TEXT NOT NULL,
	last_good_hash TEXT NOT NULL,
	series_ids TEXT NOT NULL,
	note TEXT NOT NULL,
	accepted BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL,
	CONSTRAINT pk_triage PRIMARY KEY (id),
	CONSTRAINT fk_triage_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
CREATE INDEX ix_runs_commit ON runs (commit_id);
CREATE INDEX ix_measurements_run ON measurements (run_id);
CREATE INDEX ix_measurements_series ON measurements (series_id, run_id, value);
COMMIT;
